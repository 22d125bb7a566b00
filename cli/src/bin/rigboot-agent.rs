fn main() -> std::process::ExitCode {
    rigboot_agent::main()
}
