fn main() -> std::process::ExitCode {
    rigboot_pog_miner::main(rigboot_pog_miner::device::open)
}
