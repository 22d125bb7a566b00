//! The memory and the cores of a command that does not run under Slurm.
//!
//! A cgroup would need privileges that neither `--local` nor a container has. So the command is
//! bound to its cores, and its memory is measured many times a second.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;
use parking_lot::Mutex;
use rigboot_spool::runs::TaskSpec;

use super::Purpose;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Limits {
    pub cores: usize,
    pub bytes: u64,
}

#[derive(Clone, Copy)]
pub(super) struct Machine {
    cores: usize,
    bytes: u64,
}

impl Machine {
    pub fn this() -> Result<Self> {
        let cores = std::thread::available_parallelism()?.get();
        Ok(Self { cores, bytes: nix::sys::sysinfo::sysinfo()?.ram_total() })
    }
}

impl Limits {
    /// Returns `None` where Slurm enforces the limits. The default is generous, because a command
    /// that fits a server's share of memory must not fail its check on a smaller head.
    pub fn of(purpose: Purpose, task: &TaskSpec, machine: Machine) -> Option<Self> {
        let cores = (task.cpus as usize).clamp(1, machine.cores);
        let half = machine.bytes / 2;
        let asked = task.memory_mb.map(|megabytes| u64::from(megabytes) << 20);
        // `resources` describes a subtask. A check or a merge holds several results at once.
        match purpose {
            Purpose::NodeRun => None,
            Purpose::LocalRun | Purpose::Recomputation => {
                Some(Self { cores, bytes: asked.unwrap_or(half) })
            }
            Purpose::Check => Some(Self { cores, bytes: half.max(asked.unwrap_or(0)) }),
            Purpose::Merge => Some(Self {
                cores: cores.max(machine.cores / 2),
                bytes: half.max(asked.unwrap_or(0)),
            }),
        }
    }
}

/// The number of this process's commands on each core.
static COMMANDS_BY_CORE: Mutex<BTreeMap<usize, u32>> = Mutex::new(BTreeMap::new());

/// The cores of one command. Dropping this value gives them back.
pub(super) struct Cores(Vec<usize>);

impl Cores {
    /// Takes the cores that have the fewest commands.
    pub fn reserve(count: usize) -> Result<Self> {
        let allowed = sched_getaffinity(Pid::from_raw(0))?;
        let mut cores =
            Vec::from_iter((0..CpuSet::count()).filter(|&core| allowed.is_set(core) == Ok(true)));
        // Otherwise the controllers of all jobs would begin with the same core.
        let first = std::process::id() as usize % cores.len().max(1);
        cores.rotate_left(first);
        let mut commands = COMMANDS_BY_CORE.lock();
        cores.sort_by_key(|core| commands.get(core).copied().unwrap_or(0));
        cores.truncate(count);
        cores.iter().for_each(|&core| *commands.entry(core).or_default() += 1);
        Ok(Self(cores))
    }

    pub fn list(&self) -> String {
        Vec::from_iter(self.0.iter().map(usize::to_string)).join(",")
    }
}

impl Drop for Cores {
    fn drop(&mut self) {
        let mut commands = COMMANDS_BY_CORE.lock();
        self.0.iter().for_each(|&core| *commands.entry(core).or_insert(1) -= 1);
    }
}

/// Returns whether the processes and the `/dev/shm` of a sandbox hold more than `limit` bytes.
/// `init` is the ID that the sandbox's first process has outside.
pub(super) fn is_over(init: u32, limit: u64) -> bool {
    let root = PathBuf::from(format!("/proc/{init}/root"));
    let shared = nix::sys::statvfs::statvfs(&root.join("dev/shm"))
        .map_or(0, |usage| (usage.blocks() - usage.blocks_free()) * usage.fragment_size());
    let entries = fs::read_dir(root.join("proc")).into_iter().flatten().flatten();
    let is_process =
        |entry: &fs::DirEntry| entry.file_name().to_string_lossy().parse::<u32>().is_ok();
    let processes = Vec::from_iter(entries.filter(is_process).map(|entry| entry.path()));
    // The second count is slower, but counts a page only once if forked processes share it.
    let resident =
        |process: &Path| usage_in(&process.join("status"), ["RssAnon:", "VmSwap:", "RssShmem:"]);
    let proportional = |process: &Path| {
        let fields = ["Pss_Anon:", "SwapPss:", "Pss_Shmem:"];
        usage_in(&process.join("smaps_rollup"), fields).or(resident(process))
    };
    let exceeds = |measure: &dyn Fn(&Path) -> Option<[u64; 3]>| {
        let usages = Vec::from_iter(processes.iter().filter_map(|process| measure(process)));
        let [private, swapped, mapped] =
            [0, 1, 2].map(|field| usages.iter().map(|usage| usage[field]).sum::<u64>());
        // The shared memory that is mapped may be the very files in `/dev/shm`.
        private + swapped + mapped.max(shared) > limit
    };
    exceeds(&resident) && exceeds(&proportional)
}

/// Returns these fields of a file in `/proc`, in bytes.
fn usage_in(path: &Path, fields: [&str; 3]) -> Option<[u64; 3]> {
    let text = fs::read_to_string(path).ok()?;
    let kib = |field: &str| {
        text.lines()
            .find_map(|line| line.strip_prefix(field)?.split_whitespace().next()?.parse().ok())
    };
    Some(fields.map(|field| kib(field).unwrap_or(0_u64) << 10))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_subtask_gets_what_it_asks_for_and_checks_and_merges_at_least_half() {
        let machine = Machine { cores: 8, bytes: 16 << 30 };
        for (purpose, cpus, memory_mb, cores, megabytes) in [
            (Purpose::LocalRun, 2, None, 2, 8192),
            (Purpose::Recomputation, 64, Some(100), 8, 100),
            (Purpose::Check, 1, Some(100), 1, 8192),
            (Purpose::Check, 1, Some(9000), 1, 9000),
            (Purpose::Merge, 1, None, 4, 8192),
        ] {
            let task = TaskSpec { cpus, memory_mb, ..TaskSpec::default() };
            let limits = Limits { cores, bytes: megabytes << 20 };
            assert_eq!(Limits::of(purpose, &task, machine), Some(limits), "{purpose:?}");
        }
    }
}
