fn main() -> std::process::ExitCode {
    rigboot_pos_worker::main()
}
