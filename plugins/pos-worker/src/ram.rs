//! How much RAM there is to take, so that taking it gets nothing else killed.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rigboot_formats::megabytes;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ram {
    pub total_bytes: u64,
    /// What is available, less a reserve for the growth of others.
    pub spare_bytes: u64,
}

/// For cgroup v2 and v1: the controller as `/proc/self/cgroup` names it, its mount, the files of
/// the limit and the usage, and the figure of the cache that can be dropped.
const CGROUPS: [[&str; 5]; 2] = [
    ["", "sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"],
    [
        "memory",
        "sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file",
    ],
];

/// From a file of lines such as `Dirty: 12 kB` or `inactive_file 4096`.
pub fn figure_in(text: &str, name: &str) -> Option<u64> {
    let mut words = text
        .lines()
        .map(str::split_whitespace)
        .find_map(|mut words| (words.next()?.trim_end_matches(':') == name).then_some(words))?;
    let number: u64 = words.next()?.parse().ok()?;
    number.checked_mul(if words.next() == Some("kB") { 1024 } else { 1 })
}

/// The limit of each control group around this process, and what is left of it.
fn limits(root: &Path) -> Vec<(u64, u64)> {
    let memberships = fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    let mut limits = Vec::new();
    for [controller, mount, limit, usage, cache] in CGROUPS {
        let own = memberships
            .lines()
            .find_map(|line| line.split_once(':')?.1.strip_prefix(controller)?.strip_prefix(":/"));
        let limit_of = |group: &Path| {
            let read = |name| fs::read_to_string(root.join(mount).join(group).join(name)).ok();
            let number = |name| read(name)?.trim().parse::<u64>().ok();
            let (limit, usage) = (number(limit)?, number(usage)?);
            let cache = read("memory.stat").and_then(|text| figure_in(&text, cache));
            Some((limit, limit.saturating_sub(usage.saturating_sub(cache.unwrap_or(0)))))
        };
        limits
            .extend(own.into_iter().flat_map(|own| Path::new(own).ancestors()).flat_map(limit_of));
    }
    limits
}

impl Ram {
    pub fn now() -> Result<Self> {
        Self::under(Path::new("/"))
    }

    fn under(root: &Path) -> Result<Self> {
        let text = fs::read_to_string(root.join("proc/meminfo"))
            .context("cannot tell how much RAM is free; is /proc mounted?")?;
        let figure =
            |name| figure_in(&text, name).with_context(|| format!("/proc/meminfo lacks {name}"));
        // On a RAM root, writing a page back moves it and frees little.
        let unwritten = figure("Dirty").unwrap_or(0) + figure("Writeback").unwrap_or(0);
        let machine = (figure("MemTotal")?, figure("MemAvailable")?.saturating_sub(unwritten));
        let least = |(total, free): (u64, u64), (limit, left)| (total.min(limit), free.min(left));
        let (total_bytes, free) = limits(root).into_iter().fold(machine, least);
        Ok(Self { total_bytes, spare_bytes: free.saturating_sub((total_bytes / 16).min(1 << 30)) })
    }

    pub fn require(self, bytes: u64) -> Result<()> {
        let (needed, spare) = (megabytes(bytes), megabytes(self.spare_bytes));
        ensure!(bytes <= self.spare_bytes, "it needs {needed} of RAM, and {spare} can be spared");
        Ok(())
    }
}

/// Should others take the RAM all the same, the kernel then kills this process and not them.
pub fn volunteer_to_be_killed() {
    if let Err(error) = fs::write("/proc/self/oom_score_adj", "1000") {
        eprintln!("cannot ask to be the first to go if RAM runs out: {error}");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mebibytes_with(files: &[(&str, &str)]) -> (u64, u64) {
        let root = tempfile::tempdir().unwrap();
        let machine = "MemTotal: 4194304 kB\nMemAvailable:  3145728 kB\nDirty: 102400 kB\n";
        for (path, text) in [("proc/meminfo", machine)].iter().chain(files) {
            fs::create_dir_all(root.path().join(path).parent().unwrap()).unwrap();
            fs::write(root.path().join(path), text).unwrap();
        }
        let ram = Ram::under(root.path()).unwrap();
        (ram.total_bytes >> 20, ram.spare_bytes >> 20)
    }

    #[test]
    fn the_tightest_of_the_machine_and_its_control_groups_counts_less_a_reserve() {
        assert_eq!(mebibytes_with(&[]), (4096, 3072 - 100 - 256));
        let second = [
            ("proc/self/cgroup", "0::/outer/inner\n"),
            ("sys/fs/cgroup/outer/inner/memory.max", "max\n"),
            ("sys/fs/cgroup/outer/inner/memory.current", "1\n"),
            ("sys/fs/cgroup/outer/memory.max", "1073741824\n"),
            ("sys/fs/cgroup/outer/memory.current", "536870912\n"),
            ("sys/fs/cgroup/outer/memory.stat", "anon 5\ninactive_file 104857600\n"),
        ];
        assert_eq!(mebibytes_with(&second), (1024, 512 + 100 - 64));
        // A container sees its own group as the root.
        let first = [
            ("proc/self/cgroup", "5:cpu:/\n4:memory:/docker/1\n0::/\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "268435456\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "300000000\n"),
        ];
        assert_eq!(mebibytes_with(&first), (256, 0));
    }
}
