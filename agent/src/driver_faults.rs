//! Reads in the kernel's log why a driver did not take its device.

/// The kernel logs these words when a signature rule or lockdown refuses a module.
const REJECTIONS: [&str; 3] = [
    "Loading of unsigned module is rejected",
    "Loading of module with unavailable key is rejected",
    "unsigned module loading is restricted",
];

pub fn rejected_module(log: &str) -> Option<&'static str> {
    REJECTIONS.iter().any(|words| log.contains(words)).then_some(
        "Secure Boot refused a kernel module; build its plugin with a --signing-key that this \
         machine has enrolled, or turn Secure Boot off",
    )
}

/// Call this only for a device without a driver, because drivers also ask for firmware that they
/// can do without.
pub fn of_device(address: &str, log: &str) -> Option<String> {
    let own = || log.lines().rev().filter(|line| line.contains(address));
    let firmware =
        own().find_map(|line| line.split_once("Direct firmware load for ")?.1.split(' ').next());
    (firmware.map(|name| format!("the firmware {name} is missing")))
        .or_else(|| {
            own().find(|line| line.contains("failed") || line.contains("NVRM")).map(String::from)
        })
        .or_else(|| rejected_module(log).map(String::from))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_card_gets_its_own_cause() {
        let log = "amdgpu 0000:01:00.0: Direct firmware load for amdgpu/vega20_ta.bin failed with error -2
amdgpu 0000:01:00.0: Direct firmware load for amdgpu/vega20_smc.bin failed with error -2
amdgpu 0000:01:00.0: probe with driver amdgpu failed with error -2
amdgpu 0000:02:00.0: probe with driver amdgpu failed with error -110";
        assert_eq!(
            of_device("0000:01:00.0", log).unwrap(),
            "the firmware amdgpu/vega20_smc.bin is missing"
        );
        assert!(of_device("0000:02:00.0", log).unwrap().ends_with("error -110"));
        assert_eq!(of_device("0000:03:00.0", log), None);
        let locked = format!("{log}\nLoading of module with unavailable key is rejected");
        assert!(of_device("0000:03:00.0", &locked).unwrap().starts_with("Secure Boot refused"));
    }
}
