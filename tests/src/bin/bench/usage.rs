//! What a process, or the machine, has spent.

use std::fs;

pub fn cpu_seconds(pid: u32) -> f64 {
    let status = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    let fields = status.rsplit(')').next().unwrap().split_whitespace();
    fields.skip(11).take(2).map(|ticks| ticks.parse::<f64>().unwrap() / 100.0).sum()
}

/// `field` is a line of the process's status, such as `VmRSS`.
pub fn kilobytes(pid: u32, field: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    // A peer that has crashed under the load has none.
    status
        .split(&format!("{field}:"))
        .nth(1)
        .map_or(0, |rest| rest.split_whitespace().next().unwrap().parse().unwrap())
}

/// Returns all that the machine's cores have spent on anything but waiting.
pub fn machine_cpu_seconds() -> f64 {
    let table = fs::read_to_string("/proc/stat").unwrap();
    let ticks = table.split_whitespace().skip(1).take(8).enumerate();
    let busy = ticks.filter(|(column, _)| ![3, 4].contains(column));
    busy.map(|(_, ticks)| ticks.parse::<f64>().unwrap() / 100.0).sum()
}
