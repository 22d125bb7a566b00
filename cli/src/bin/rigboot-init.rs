fn main() -> std::process::ExitCode {
    rigboot_initramfs::main()
}
