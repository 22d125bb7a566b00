//! Builds the root on zram out of the SquashFS, and switches to it.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use nix::mount::{MsFlags, umount};
use rigboot_formats::command::output_of;
use rigboot_formats::image::RootMode;
use rigboot_formats::kernel_args::zram_bytes;
use rigboot_formats::node_paths;

use crate::loop_device::LoopDevice;
use crate::machine;

// systemd leaves mounts under /run/initramfs alone, also at shutdown.
pub const IMAGE: &str = "/run/initramfs/image";
const WRITABLE: &str = "/run/initramfs/writable";
const NEW_ROOT: &str = "/new-root";
const ZRAM: &str = "/dev/zram0";
/// The init's first argument, when it is to run a program of the image.
pub const IN_IMAGE: &str = "in-image";

pub fn mount(source: &str, target: &str, kind: &str, flags: MsFlags, options: &str) -> Result<()> {
    fs::create_dir_all(target)?;
    nix::mount::mount(Some(source), target, Some(kind), flags, Some(options))
        .with_context(|| format!("cannot mount {source} on {target}"))
}

pub fn mount_image(file: File) -> Result<()> {
    let read_only = File::open(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
    let squashfs = LoopDevice::attach(&read_only)?;
    mount(&squashfs.path, IMAGE, "squashfs", MsFlags::MS_RDONLY, "")?;
    squashfs.release_when_unused()
}

pub fn build(mode: RootMode, unpacked_size: u64, zram_percent: Option<u8>) -> Result<()> {
    // zram is bounded by its size and not by mem_limit, because a full file system recovers and a
    // failed write does not.
    let size = zram_bytes(machine::total_memory()?, zram_percent);
    fs::write("/sys/block/zram0/comp_algorithm", "zstd").context("zram does not take zstd")?;
    fs::write("/sys/block/zram0/disksize", size.to_string()).context("cannot size zram")?;
    let format = "mke2fs -q -F -t ext4 -b 4096 -m 0 -O ^has_journal,^resize_inode -E assume_storage_prezeroed=1,nodiscard";
    run_from_image("/dev", "dev", &format!("{format} {ZRAM}")).context("cannot format zram")?;
    // Without `discard`, deleting a file would not give its RAM back.
    let mount_zram = |target| mount(ZRAM, target, "ext4", MsFlags::MS_NOATIME, "discard");

    match mode {
        RootMode::Overlay => {
            mount_zram(WRITABLE)?;
            for directory in ["upper", "work"] {
                fs::create_dir(Path::new(WRITABLE).join(directory))?;
            }
            let layers =
                format!("lowerdir={IMAGE},upperdir={WRITABLE}/upper,workdir={WRITABLE}/work");
            mount("overlay", NEW_ROOT, "overlay", MsFlags::MS_NOATIME, &layers)
        }
        RootMode::Zram => {
            mount_zram(NEW_ROOT)?;
            machine::require_space(Path::new(NEW_ROOT), unpacked_size).context("the root")?;
            run_from_image(NEW_ROOT, "tmp", "cp --archive --one-file-system /. /tmp/")
                .context("cannot copy the root")?;
            // `cp` saw the new root in the place of /tmp, and copied that directory's mode.
            fs::set_permissions(
                format!("{NEW_ROOT}/tmp"),
                fs::metadata(format!("{IMAGE}/tmp"))?.permissions(),
            )?;
            Ok(umount(IMAGE)?)
        }
    }
}

/// Runs one of the image's own tools, with `source` mounted over the image's directory `over`.
fn run_from_image(source: &str, over: &str, command: &str) -> Result<()> {
    let target = format!("{IMAGE}/{over}");
    mount(source, &target, "none", MsFlags::MS_BIND, "")?;
    let program = command.split(' ').next().unwrap_or(command);
    output_of(Command::new("/init").arg(IN_IMAGE).args(command.split(' ')))
        .map_err(|error| error.named(program))?;
    Ok(umount(target.as_str())?)
}

/// Does the work of the `chroot` program, which a small stage 1 lacks.
pub fn exec_in_image(program: &str, arguments: &[String]) -> ExitCode {
    let error = std::os::unix::fs::chroot(IMAGE).err().unwrap_or_else(|| {
        Command::new(program).args(arguments).env("PATH", machine::PATH).current_dir("/").exec()
    });
    eprintln!("cannot run {program}: {error}");
    ExitCode::FAILURE
}

pub fn switch() -> Result<()> {
    for mount_point in ["/dev", "/proc", "/sys", "/run"] {
        mount(mount_point, &format!("{NEW_ROOT}{mount_point}"), "none", MsFlags::MS_MOVE, "")?;
    }
    // The initramfs cannot be unmounted; only emptying it frees its RAM.
    fs::remove_dir_all("/usr")?;
    fs::remove_file("/init")?;
    fs::remove_file(node_paths::STAGE1_SETTINGS)?;
    std::env::set_current_dir(NEW_ROOT)?;
    mount(".", "/", "none", MsFlags::MS_MOVE, "")?;
    std::os::unix::fs::chroot(".")?;
    Ok(std::env::set_current_dir("/")?)
}
