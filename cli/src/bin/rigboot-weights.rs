fn main() -> std::process::ExitCode {
    rigboot_weights::main()
}
