//! Stage 1, the initramfs's `/init`. It brings up the network, builds the root and switches to it.

use std::convert::Infallible;
use std::fs::File;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};
use nix::mount::MsFlags;
use rigboot_delivery::files;
use rigboot_formats::image::{RootMode, SQUASHFS_MODULES, Stage1Settings, WRITABLE_ROOT_MODULES};
use rigboot_formats::kernel_args::BreakPoint;
use rigboot_formats::node_paths;
use rigboot_formats::wire::Stage;

use crate::head::HeadClient;
use crate::modules::ModuleLoader;
use crate::network::BootLink;
use crate::reporter::Reporter;
use crate::root::{self, mount};
use crate::{console, machine, network, relay};

pub fn mount_kernel_file_systems() -> Result<()> {
    let plain = MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
    mount("devtmpfs", "/dev", "devtmpfs", MsFlags::MS_NOSUID, "mode=755")?;
    mount("proc", "/proc", "proc", plain | MsFlags::MS_NOEXEC, "")?;
    mount("sysfs", "/sys", "sysfs", plain | MsFlags::MS_NOEXEC, "")?;
    mount("tmpfs", "/run", "tmpfs", plain, "mode=755,size=20%")?;
    Ok(std::fs::create_dir(node_paths::RUN_DIR)?)
}

pub async fn run(reporter: &Reporter) -> Result<Infallible> {
    let arguments = machine::kernel_args()?;
    let settings: Stage1Settings = files::read_json(node_paths::STAGE1_SETTINGS)?;
    let mode = arguments.root_mode.unwrap_or(settings.root_mode);
    let mut modules = ModuleLoader::new(&settings.modules);
    if !arguments.breaks.is_empty() {
        console::wait_for_keyboard(&mut modules);
    }

    // The kernel has used the microcode by now, and it would only take up RAM.
    if std::fs::remove_dir_all("/kernel").is_ok() {
        reporter.note("the kernel was given microcode for this CPU");
    }

    console::shell_if_asked(&arguments, BreakPoint::Network);
    let head = match arguments.head.zip(BootLink::of(&arguments)) {
        Some((head, link)) => {
            reporter.reached(Stage::Kernel, network::bring_up(link, &mut modules, reporter).await);
            let head = HeadClient::new(head, reporter);
            let root = head.release().await?.image.root;
            if let Err(error) = network::start_netconsole(link, &head.arguments, &mut modules) {
                reporter.note(format!(
                    "the kernel's log will reach the head only through the journal: {error:#}"
                ));
            }
            if head.arguments.peers.is_some() {
                relay::mount_cache()?;
                if let Err(error) = relay::start() {
                    reporter.note(format!("this node cannot serve others: {error:#}"));
                }
            }
            Some((head, root))
        }
        None => {
            reporter.reached(Stage::Kernel, "booting without a head");
            None
        }
    };

    console::shell_if_asked(&arguments, BreakPoint::Root);
    let copy_size = if mode == RootMode::Zram { settings.root_unpacked_size } else { 0 };
    let squashfs = if let Ok(appended) = File::open(node_paths::STAGE1_ROOT) {
        machine::require_memory(copy_size).context("the root")?;
        std::fs::remove_file(node_paths::STAGE1_ROOT)?;
        appended
    } else {
        let (head, root) =
            head.context("this initramfs holds no root, and rigboot.head= names no head")?;
        machine::require_memory(root.size.saturating_add(copy_size)).context("the root")?;
        if mode == RootMode::Overlay && head.arguments.peers.is_some() {
            relay::cache().pin(root.hash)?;
        }
        let (file, sources) = head.artifact("the root", root).await?;
        reporter.note(format!("fetched and verified the root: {sources}"));
        file
    };
    SQUASHFS_MODULES.iter().try_for_each(|name| modules.load(name))?;
    root::mount_image(squashfs)?;
    let mut root_modules = ModuleLoader::under(root::IMAGE, &settings.root_modules);
    WRITABLE_ROOT_MODULES.iter().try_for_each(|name| root_modules.load(name))?;
    root::build(mode, copy_size, arguments.zram_percent)?;
    root::switch()?;
    reporter.reached(Stage::Root, format!("switched to the {mode} root, zstd-compressed in RAM"));
    let error = Command::new(node_paths::STAGE2).args(std::env::args_os().skip(1)).exec();
    Err(error).context("cannot start stage 2")
}
