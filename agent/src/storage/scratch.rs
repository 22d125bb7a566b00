//! Keeps the named disk mounted on `/scratch`, and offers a part of it to the volume daemon.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::statvfs::statvfs;
use rigboot_delivery::files;
use rigboot_formats::command::{output_of_async, run_async};
use rigboot_team::node::set_problem;
use rigboot_team::storage::{
    DISK_CACHE_FILE, DiskCacheSettings, JOBS_SCRATCH, SCRATCH, SCRATCH_READY_FILE, ScratchDisk,
    USERS_SCRATCH,
};
use tokio::process::Command;
use tokio::sync::watch;

use super::disks::{self, Contents, Disk, LABEL};
use super::{detach, fault, mount_table, run};

/// This file has the name of the disk, from just before the service mounts it.
const CLAIM: &str = "/run/rigboot/storage/scratch-claim.json";
/// Until this file exists, all folders of jobs on the disk are from an earlier boot.
const CLEANED_MARK: &str = "/run/rigboot/storage/scratch-cleaned";
const CACHE: &str = "/scratch/.volumes";
const PROBE_PERIOD: Duration = Duration::from_secs(30);
/// A second disk that fits the name gets this long to show up, before the first is formatted.
const SETTLING_TIME: Duration = Duration::from_secs(10);
/// Jobs wait for the disk, so a step that takes longer than this becomes the node's problem.
const SLOW_STEP: Duration = Duration::from_secs(90);
const PROBLEM: &str = "scratch";

pub fn is_ready(disk: &ScratchDisk) -> bool {
    files::read_json(SCRATCH_READY_FILE).is_ok_and(|ready: ScratchDisk| ready == *disk)
}

pub async fn keep(wanted: watch::Receiver<Option<ScratchDisk>>) {
    fault::repeat(PROBLEM, wanted, step_and_report_a_delay).await;
}

/// A check or a format of the disk must not be cut short, however long it takes.
async fn step_and_report_a_delay(wanted: Option<ScratchDisk>) -> Result<Duration> {
    let mut step = pin!(step(wanted));
    if let Ok(outcome) = tokio::time::timeout(SLOW_STEP, &mut step).await {
        return outcome;
    }
    if let Err(error) = set_problem(PROBLEM, Some("it is still waiting for its scratch disk")) {
        eprintln!("{error:#}");
    }
    step.await
}

async fn step(wanted: Option<ScratchDisk>) -> Result<Duration> {
    let is_mounted = mount_table::at(SCRATCH.as_ref())?.is_some_and(|mount| mount.kind == "ext4");
    let mut claim = files::read_json::<String>(CLAIM).ok();
    let is_over = |name: &mut String| !is_mounted || wanted.iter().all(|disk| disk.name != *name);
    if claim.take_if(is_over).is_some() {
        let _ = [DISK_CACHE_FILE, SCRATCH_READY_FILE].map(fs::remove_file);
        if is_mounted {
            detach(SCRATCH.as_ref()).await.context("it cannot unmount its scratch disk")?;
        }
        fs::remove_file(CLAIM)?;
    }
    let Some(disk) = wanted else { return Ok(PROBE_PERIOD) };
    let name = &disk.name;
    if claim.is_none() {
        mount(name).await.with_context(|| format!("it lacks the scratch disk {name}"))?;
    }
    let use_disk = async {
        if !is_ready(&disk) {
            let disk = disk.clone();
            tokio::task::spawn_blocking(move || lay_out(&disk)).await??;
        }
        // After an error of the disk, ext4 refuses all writes.
        run(Command::new("touch").arg(JOBS_SCRATCH)).await
    };
    use_disk.await.with_context(|| format!("its scratch disk {name} has failed"))?;
    Ok(PROBE_PERIOD)
}

async fn mount(name: &str) -> Result<()> {
    if let Some(other) = mount_table::at(SCRATCH.as_ref())? {
        bail!("something else has mounted a file system of the type {} on {SCRATCH}", other.kind);
    }
    let disk = disks::find(name)?;
    if disks::contents_of(&disk).await? == Contents::Blank {
        format(name, &disk).await?;
    }
    let Disk { device, link } = disk;
    // The statuses 1 and 2 mean that e2fsck has mended the file system.
    let check = run_async(Command::new("e2fsck").arg("-p").arg(&device), b"", None).await?;
    ensure!(
        matches!(check.status.code(), Some(0..=3)),
        "{} is in use or damaged; run on the node: e2fsck {}",
        device.display(),
        link.display()
    );
    fs::create_dir_all(SCRATCH)?;
    files::replace(CLAIM, 0o600, serde_json::to_vec(name)?)?;
    let options = ["-t", "ext4", "-o", "nosuid,nodev,noatime,errors=remount-ro"];
    run(Command::new("mount").args(options).arg(&device).arg(SCRATCH)).await?;
    eprintln!("mounted {} on {SCRATCH}", device.display());
    Ok(())
}

async fn format(name: &str, disk: &Disk) -> Result<()> {
    tokio::time::sleep(SETTLING_TIME).await;
    run(Command::new("udevadm").arg("settle")).await?;
    ensure!(
        disks::find(name)? == *disk && disks::contents_of(disk).await? == Contents::Blank,
        "its disks are still changing"
    );
    eprintln!("formatting the blank disk {}", disk.device.display());
    let mut mke2fs = Command::new("mke2fs");
    mke2fs.args(["-q", "-t", "ext4", "-m", "1", "-L", LABEL]).arg(&disk.device);
    Ok(output_of_async(&mut mke2fs, b"", None).await.map(drop)?)
}

fn lay_out(disk: &ScratchDisk) -> Result<()> {
    if !Path::new(CLEANED_MARK).exists() {
        let _ = fs::remove_dir_all(JOBS_SCRATCH);
        files::replace(CLEANED_MARK, 0o600, "")?;
    }
    for (folder, mode) in [(JOBS_SCRATCH, 0o755), (USERS_SCRATCH, 0o755), (CACHE, 0o700)] {
        DirBuilder::new().recursive(true).mode(mode).create(folder)?;
    }
    let space = statvfs(SCRATCH)?;
    let max_bytes = space.blocks() * space.fragment_size() / 100 * u64::from(disk.cache_percent);
    let cache = DiskCacheSettings { folder: CACHE.into(), max_bytes };
    files::replace(DISK_CACHE_FILE, 0o600, serde_json::to_vec(&cache)?)?;
    files::replace(SCRATCH_READY_FILE, 0o600, serde_json::to_vec(disk)?)
}
