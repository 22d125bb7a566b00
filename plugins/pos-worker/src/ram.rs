//! Finds out how much RAM the worker can take without getting another program killed.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rigboot_formats::megabytes;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ram {
    pub total_bytes: u64,
    /// This is the available RAM, less a reserve for the growth of other programs.
    pub spare_bytes: u64,
}

/// Where one version of control groups keeps its figures for memory.
struct CgroupLayout {
    /// This is the controller's name in `/proc/self/cgroup`.
    controller: &'static str,
    mount: &'static str,
    limit_file: &'static str,
    usage_file: &'static str,
    /// This line of `memory.stat` counts the cache that can be dropped.
    cache_line: &'static str,
}

const CGROUP_V2: CgroupLayout = CgroupLayout {
    controller: "",
    mount: "sys/fs/cgroup",
    limit_file: "memory.max",
    usage_file: "memory.current",
    cache_line: "inactive_file",
};

const CGROUP_V1: CgroupLayout = CgroupLayout {
    controller: "memory",
    mount: "sys/fs/cgroup/memory",
    limit_file: "memory.limit_in_bytes",
    usage_file: "memory.usage_in_bytes",
    cache_line: "total_inactive_file",
};

/// Finds a figure in a file of lines such as `Dirty: 12 kB` or `inactive_file 4096`.
pub fn figure_in(text: &str, name: &str) -> Option<u64> {
    let mut words = text
        .lines()
        .map(str::split_whitespace)
        .find_map(|mut words| (words.next()?.trim_end_matches(':') == name).then_some(words))?;
    let number: u64 = words.next()?.parse().ok()?;
    number.checked_mul(if words.next() == Some("kB") { 1024 } else { 1 })
}

/// Returns the limit of each control group around this process, and what is left of that limit.
fn limits(root: &Path) -> Vec<(u64, u64)> {
    let memberships = fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    let mut limits = Vec::new();
    for CgroupLayout { controller, mount, limit_file, usage_file, cache_line } in
        [CGROUP_V2, CGROUP_V1]
    {
        let own = memberships
            .lines()
            .find_map(|line| line.split_once(':')?.1.strip_prefix(controller)?.strip_prefix(":/"));
        let limit_of = |group: &Path| {
            let read = |name| fs::read_to_string(root.join(mount).join(group).join(name)).ok();
            let number = |name| read(name)?.trim().parse::<u64>().ok();
            let limit = number(limit_file)?;
            let usage = number(usage_file)?;
            let cache = read("memory.stat").and_then(|text| figure_in(&text, cache_line));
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
        let needed = megabytes(bytes);
        let spare = megabytes(self.spare_bytes);
        ensure!(bytes <= self.spare_bytes, "it needs {needed} of RAM, and {spare} can be spared");
        Ok(())
    }
}

/// If other programs use up the RAM after all, the kernel then kills this process rather than them.
pub fn raise_oom_score() {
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
        let version_2 = [
            ("proc/self/cgroup", "0::/outer/inner\n"),
            ("sys/fs/cgroup/outer/inner/memory.max", "max\n"),
            ("sys/fs/cgroup/outer/inner/memory.current", "1\n"),
            ("sys/fs/cgroup/outer/memory.max", "1073741824\n"),
            ("sys/fs/cgroup/outer/memory.current", "536870912\n"),
            ("sys/fs/cgroup/outer/memory.stat", "anon 5\ninactive_file 104857600\n"),
        ];
        assert_eq!(mebibytes_with(&version_2), (1024, 512 + 100 - 64));
        // A container sees its own group as the root.
        let version_1 = [
            ("proc/self/cgroup", "5:cpu:/\n4:memory:/docker/1\n0::/\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "268435456\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "300000000\n"),
        ];
        assert_eq!(mebibytes_with(&version_1), (256, 0));
    }
}
