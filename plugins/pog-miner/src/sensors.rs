//! What NVML or sysfs says of a device.

use std::path::{Path, PathBuf};
use std::sync::{LazyLock, mpsc};
use std::time::Duration;

use nvml_wrapper::Nvml;
use nvml_wrapper::bitmasks::device::ThrottleReasons as Reasons;
use nvml_wrapper::enum_wrappers::device::TemperatureSensor;
use rigboot_formats::pci::{PciDevice, SYSFS_DEVICES};
use rigboot_formats::wire;
use rigboot_proofs::pog::CPU_DEVICE;

const DRIVER_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct SensorReading {
    pub celsius: Option<f64>,
    pub watts: Option<f64>,
    pub throttled_by: Option<&'static str>,
    pub busy_percent: Option<f64>,
    pub used_and_total_bytes: Option<(f64, f64)>,
}

/// The reading is empty if the driver does not answer, as happens with a dead card.
pub fn read(id: &str) -> SensorReading {
    let (answer, answered) = mpsc::channel();
    let id = id.to_owned();
    std::thread::spawn(move || {
        let reading = match id.as_str() {
            CPU_DEVICE => SensorReading { celsius: cpu_celsius(), ..SensorReading::default() },
            address => by_nvml(address)
                .unwrap_or_else(|| by_sysfs(&Path::new(SYSFS_DEVICES).join(address))),
        };
        answer.send(reading)
    });
    answered.recv_timeout(DRIVER_TIMEOUT).unwrap_or_default()
}

/// Devices that have no sensor are left out.
pub fn of_all_devices() -> Vec<wire::Reading> {
    let gpus = PciDevice::scan(Path::new(SYSFS_DEVICES)).into_iter().filter(PciDevice::can_compute);
    let reading = |device: String| {
        let SensorReading { celsius, watts, .. } = read(&device);
        let [celsius, watts] = [celsius, watts].map(|value| Some(value? as f32));
        celsius.or(watts).map(|_| wire::Reading { device, celsius, watts })
    };
    gpus.map(|gpu| gpu.address).chain([CPU_DEVICE.into()]).filter_map(reading).collect()
}

fn by_nvml(address: &str) -> Option<SensorReading> {
    static NVML: LazyLock<Option<Nvml>> = LazyLock::new(|| Nvml::init().ok());
    let card = NVML.as_ref()?.device_by_pci_bus_id(address).ok()?;
    let reasons = card.current_throttle_reasons().unwrap_or(Reasons::empty());
    let names = [
        (Reasons::SW_THERMAL_SLOWDOWN | Reasons::HW_THERMAL_SLOWDOWN, "heat"),
        (Reasons::HW_SLOWDOWN | Reasons::HW_POWER_BRAKE_SLOWDOWN, "hardware"),
        (Reasons::SW_POWER_CAP, "power limit"),
    ];
    Some(SensorReading {
        celsius: card.temperature(TemperatureSensor::Gpu).ok().map(f64::from),
        watts: card.power_usage().ok().map(|milliwatts| f64::from(milliwatts) / 1e3),
        throttled_by: names
            .into_iter()
            .find(|(own, _)| reasons.intersects(*own))
            .map(|(_, name)| name),
        busy_percent: card.utilization_rates().ok().map(|rates| rates.gpu.into()),
        used_and_total_bytes: card
            .memory_info()
            .ok()
            .map(|memory| (memory.used as f64, memory.total as f64)),
    })
}

fn number(path: PathBuf) -> Option<f64> {
    std::fs::read_to_string(path).ok()?.trim().parse().ok()
}

fn entries(directory: impl AsRef<Path>) -> impl Iterator<Item = PathBuf> {
    std::fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn by_sysfs(card: &Path) -> SensorReading {
    let sensor = |name: &str| entries(card.join("hwmon")).find_map(|chip| number(chip.join(name)));
    let power = sensor("power1_average").or(sensor("power1_input"));
    // amdgpu does not report throttling, so a card at its limits counts as throttled.
    let at_limit = |now: Option<f64>, limit| {
        now.zip(sensor(limit)).is_some_and(|(now, limit)| limit > 0.0 && now >= 0.98 * limit)
    };
    let limits = [
        (at_limit(sensor("temp1_input"), "temp1_crit"), "heat"),
        (at_limit(power, "power1_cap"), "power limit"),
    ];
    SensorReading {
        celsius: sensor("temp1_input").map(|millidegrees| millidegrees / 1e3),
        watts: power.map(|microwatts| microwatts / 1e6),
        throttled_by: limits.into_iter().find(|(reached, _)| *reached).map(|(_, name)| name),
        busy_percent: number(card.join("gpu_busy_percent")),
        used_and_total_bytes: number(card.join("mem_info_vram_used"))
            .zip(number(card.join("mem_info_vram_total"))),
    }
}

fn cpu_celsius() -> Option<f64> {
    let is_cpu = |chip: &PathBuf| {
        std::fs::read_to_string(chip.join("name"))
            .is_ok_and(|name| ["coretemp", "k10temp"].contains(&name.trim()))
    };
    Some(number(entries("/sys/class/hwmon").find(is_cpu)?.join("temp1_input"))? / 1e3)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amdgpus_files_are_read_in_their_units() {
        let card = tempfile::tempdir().unwrap();
        assert_eq!(by_sysfs(card.path()), SensorReading::default());
        std::fs::create_dir_all(card.path().join("hwmon/hwmon3")).unwrap();
        for (name, value) in [
            ("temp1_input", 71_000),
            ("temp1_crit", 94_000),
            ("power1_average", 144_500_000),
            ("power1_cap", 145_000_000),
        ] {
            std::fs::write(card.path().join("hwmon/hwmon3").join(name), format!("{value}\n"))
                .unwrap();
        }
        let expected = SensorReading {
            celsius: Some(71.0),
            watts: Some(144.5),
            throttled_by: Some("power limit"),
            ..SensorReading::default()
        };
        assert_eq!(by_sysfs(card.path()), expected);
    }
}
