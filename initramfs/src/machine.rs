//! What the running kernel says about this machine.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rigboot_formats::image::CpuSignature;
use rigboot_formats::kernel_args::KernelArgs;
use rigboot_formats::pci::{PciDevice, SYSFS_DEVICES};
use rigboot_formats::plugin::RESERVED_MEMORY_BYTES;
use rigboot_formats::wire::Inventory;
use rigboot_formats::{Mac, megabytes};

pub const PATH: &str = rigboot_formats::node_paths::SEARCH_PATH;

pub fn kernel_args() -> Result<KernelArgs> {
    String::from_utf8_lossy(&fs::read("/proc/cmdline")?).parse()
}

fn proc_field(file: &str, name: &str) -> Result<String> {
    let text = fs::read_to_string(file)?;
    let mut pairs = text.lines().filter_map(|line| line.split_once(':'));
    let (_, value) = pairs
        .find(|(key, _)| key.trim() == name)
        .with_context(|| format!("{file} lacks {name}"))?;
    Ok(value.trim().into())
}

fn memory_bytes(name: &str) -> Result<u64> {
    Ok(proc_field("/proc/meminfo", name)?.trim_end_matches(" kB").parse::<u64>()? * 1024)
}

/// Counts all that the init has written, to files and to sockets.
pub fn written_bytes() -> Result<u64> {
    Ok(proc_field("/proc/self/io", "wchar")?.parse()?)
}

fn cpu_signature() -> Option<CpuSignature> {
    let field = |name| proc_field("/proc/cpuinfo", name).ok()?.parse().ok();
    Some(CpuSignature::new(field("cpu family")?, field("model")?, field("stepping")?))
}

pub fn total_memory() -> Result<u64> {
    memory_bytes("MemTotal")
}

/// Files that zram has yet to take count in full, though the kernel calls their pages available.
fn memory_in_use() -> Result<u64> {
    let unwritten = memory_bytes("Dirty")? + memory_bytes("Writeback")?;
    Ok((total_memory()? + unwritten).saturating_sub(memory_bytes("MemAvailable")?))
}

/// The most RAM in use, sampled ten times a second until this is dropped.
pub struct MemoryPeak(Arc<AtomicU64>);

impl MemoryPeak {
    pub fn watch() -> Self {
        let peak = Arc::new(AtomicU64::new(memory_in_use().unwrap_or(0)));
        let shared = Arc::downgrade(&peak);
        tokio::spawn(async move {
            while let Some((peak, now)) = shared.upgrade().zip(memory_in_use().ok()) {
                peak.fetch_max(now, Ordering::Relaxed);
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        });
        Self(peak)
    }

    pub fn bytes(self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

fn link_mbps(mac: Mac) -> Option<u32> {
    let read = |nic: &Path, name| fs::read_to_string(nic.join(name)).ok();
    let mut nics = fs::read_dir("/sys/class/net").ok()?.flatten().map(|entry| entry.path());
    let nic =
        nics.find(|nic| read(nic, "address").and_then(|text| text.parse().ok()) == Some(mac))?;
    read(&nic, "speed")?.trim().parse().ok()
}

pub fn inventory(mac: Mac) -> Result<Inventory> {
    Ok(Inventory {
        cpu: proc_field("/proc/cpuinfo", "model name").unwrap_or_default(),
        memory_bytes: total_memory()?,
        nic_mbps: link_mbps(mac),
        pci: PciDevice::scan(Path::new(SYSFS_DEVICES)),
        cpu_signature: cpu_signature(),
        machine: None,
    })
}

pub fn require_memory(bytes: u64) -> Result<()> {
    let free = memory_bytes("MemAvailable")?.saturating_sub(RESERVED_MEMORY_BYTES);
    ensure!(
        bytes <= free,
        "it needs {} of RAM, and this node has {} to spare",
        megabytes(bytes),
        megabytes(free)
    );
    Ok(())
}

pub fn require_space(root: &Path, bytes: u64) -> Result<()> {
    let status = nix::sys::statvfs::statvfs(root)?;
    let free = status.blocks_available() * status.fragment_size();
    ensure!(
        bytes <= free,
        "it unpacks to {}, and the RAM root has {} free; add RAM or raise zram_percent",
        megabytes(bytes),
        megabytes(free)
    );
    Ok(())
}
