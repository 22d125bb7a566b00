#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| rigboot_server::fuzzing::dhcp(bytes));
