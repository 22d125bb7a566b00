fn main() -> std::process::ExitCode {
    rigboot_job_node::main()
}
