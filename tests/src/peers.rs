//! Other people's servers and clients. They get a Debian root of their own, since installing
//! them on this machine would start a DHCP server on it.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use rigboot_formats::Hash;
use rigboot_lab::{Network, output_of};

use crate::{HEAD_ADDRESS, program};

const PACKAGES: &str =
    "atftpd,dnsmasq-base,isc-dhcp-client,isc-dhcp-relay,kea-admin,kea-dhcp4-server,nginx";

/// Makes a Debian tree under `target/`, unless it is there from an earlier run.
pub fn debian_root(suite: &str, packages: &str) -> PathBuf {
    let name = format!("test-roots/{suite}-{}", Hash::of(packages.as_bytes()).short());
    let root = program("rigboot").parent().unwrap().with_file_name(name);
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

pub fn root() -> &'static Path {
    static ROOT: OnceLock<PathBuf> = OnceLock::new();
    ROOT.get_or_init(|| debian_root("bookworm", PACKAGES))
}

/// A command whose words hold no spaces. Its paths lie in [`root`].
pub fn command(network: &Network, line: &str) -> Command {
    let mut command = network.command("chroot");
    command.arg(root()).args(line.split_whitespace());
    command
}

pub const DEBIAN_IMAGE: &str = "localhost/rigboot-test-debian";

/// Puts Debian 13 into the container engine, so that no test needs a registry.
pub fn import_image(name: &str, packages: &str) {
    if docker(&format!("image inspect {name}")).is_err() {
        let import = r#"tar -C "$1" -c . | docker import --change 'ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin' - "$2""#;
        let root = debian_root("trixie", packages);
        output_of(Command::new("sh").args(["-ec", import, "sh"]).arg(root).arg(name)).unwrap();
    }
}

/// The words of `line` hold no spaces.
pub fn docker(line: &str) -> anyhow::Result<String> {
    output_of(Command::new("docker").args(line.split_whitespace()))
}

/// A network with a cable to the container, whose end is `lan0` and has the head's address.
pub fn network_for(container: &str) -> Network {
    let lab = Network::new(None).unwrap();
    let pid = docker(&format!("inspect --format {{{{.State.Pid}}}} {container}")).unwrap();
    lab.run(&format!("ip link add head up master lab0 type veth peer name lan0 netns {pid}"))
        .unwrap();
    for setup in [&format!("address add {HEAD_ADDRESS}/24 dev lan0"), "link set lan0 up"] {
        lab.run(&format!("nsenter --net --target {pid} ip {setup}")).unwrap();
    }
    lab
}

pub fn debian_image() -> &'static str {
    static IMPORTED: OnceLock<()> = OnceLock::new();
    IMPORTED.get_or_init(|| {
        import_image(DEBIAN_IMAGE, "mawk");
    });
    DEBIAN_IMAGE
}
