//! Images and networks for the container engine.

use std::process::Command;
use std::sync::OnceLock;

use rigboot_formats::command::{CommandError, output_of};
use rigboot_lab::{Network, killed_with_this_thread};

use crate::{HEAD_ADDRESS, debian};

pub const DEBIAN_IMAGE: &str = "localhost/rigboot-test-debian";

/// Puts Debian 13 into the container engine, so that no test needs a registry.
pub fn import_image(name: &str, packages: &str) {
    if docker(&format!("image inspect {name}")).is_err() {
        let import = r#"tar -C "$1" -c . | docker import --change 'ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin' - "$2""#;
        let root = debian::root_with("trixie", packages);
        output_of(Command::new("sh").args(["-ec", import, "sh"]).arg(root).arg(name)).unwrap();
    }
}

/// Runs `docker` with the words of `line`, which is split at spaces.
pub fn docker(line: &str) -> Result<String, CommandError> {
    output_of(Command::new("docker").args(line.split_whitespace()))
}

/// Returns a network with a cable to the container. There, `lan0` gets the head's address.
pub fn network_for(container: &str) -> Network {
    let lab = Network::new(None).unwrap();
    let pid = pid_of(container);
    lab.run(&format!("ip link add head up master lab0 type veth peer name lan0 netns {pid}"))
        .unwrap();
    for setup in [&format!("address add {HEAD_ADDRESS}/24 dev lan0"), "link set lan0 up"] {
        lab.run(&format!("nsenter --net --target {pid} ip {setup}")).unwrap();
    }
    // Users log in to the head from here.
    lab.run("ip address add 10.77.0.2/24 dev lab0").unwrap();
    lab
}

pub fn debian_image() -> &'static str {
    static IMPORTED: OnceLock<()> = OnceLock::new();
    IMPORTED.get_or_init(|| {
        import_image(DEBIAN_IMAGE, "mawk");
    });
    DEBIAN_IMAGE
}

/// Returns a command for one of this machine's programs that has the container's network.
pub fn command_in_network_of(container: &str, program: &str) -> Command {
    let mut command = killed_with_this_thread("nsenter");
    command.args(["--net", "--target", pid_of(container).trim(), program]);
    command
}

fn pid_of(container: &str) -> String {
    docker(&format!("inspect --format {{{{.State.Pid}}}} {container}")).unwrap()
}
