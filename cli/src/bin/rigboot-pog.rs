fn main() {
    rigboot_pog_miner::main()
}
