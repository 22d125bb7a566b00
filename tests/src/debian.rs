//! Debian trees that hold third-party servers and clients. Installing those on this machine would
//! start a DHCP server on it.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use rigboot_formats::Hash;
use rigboot_formats::command::output_of;
use rigboot_lab::Network;

use crate::target_path;

const PACKAGES: &str =
    "atftpd,dnsmasq-base,isc-dhcp-client,isc-dhcp-relay,kea-admin,kea-dhcp4-server,nginx";

/// Makes a Debian tree under `target/`, unless it is there from an earlier run.
pub fn root_with(suite: &str, packages: &str) -> PathBuf {
    let name = format!("test-roots/{suite}-{}", Hash::of(packages.as_bytes()).short());
    let root = target_path(name);
    // Tests run side by side, and two that want the same tree would share one draft.
    std::fs::create_dir_all(root.parent().unwrap()).unwrap();
    let lock = File::create(root.with_extension("lock")).unwrap();
    lock.lock().unwrap();
    if !root.exists() {
        let draft = root.with_extension("draft");
        let _ = std::fs::remove_dir_all(&draft);
        std::fs::create_dir_all(&draft).unwrap();
        let mut mmdebstrap = Command::new("unshare");
        mmdebstrap.args([
            "--mount",
            "mmdebstrap",
            "--mode=root",
            "--variant=apt",
            "--include",
            packages,
            suite,
        ]);
        output_of(mmdebstrap.arg(&draft)).unwrap();
        std::fs::rename(draft, &root).unwrap();
    }
    root
}

/// Returns the tree with the DHCP, TFTP and HTTP programs.
pub fn tools_root() -> &'static Path {
    static ROOT: OnceLock<PathBuf> = OnceLock::new();
    ROOT.get_or_init(|| root_with("bookworm", PACKAGES))
}

/// Returns a command that runs in [`tools_root`]. `line` is split at spaces.
pub fn tool(network: &Network, line: &str) -> Command {
    let mut command = network.command("chroot");
    command.arg(tools_root()).args(line.split_whitespace());
    command
}
