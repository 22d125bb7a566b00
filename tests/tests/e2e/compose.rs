//! The real `docker-compose.yml`, with local base images and a lab network in the host's place.

use std::process::Command;

use rigboot_formats::command::output_of;
use rigboot_lab::{Boot, Machine, MachineSpec, Network};
use rigboot_tests::containers::{self, DEBIAN_IMAGE, docker};
use rigboot_tests::volume_builds::LAYOUT;
use rigboot_tests::{
    Data, TIMEOUT, assert_contains, debian, eventually, eventually_slowly, project_file,
};

use crate::registry::{self, REGISTRY, STORED_LOGIN};

const HOST: &str = "rigboot-test-host";
const RUST_IMAGE: &str = "localhost/rigboot-test-rust";

/// Adds this machine's toolchain to a Debian tree, with the certificates and the Cargo settings
/// by which it reaches its registry.
const IMPORT_RUST: &str = r#"
    rust=$("$(dirname "$CARGO")/rustc" --print sysroot)
    cp -al "$1" tree
    mkdir -p tree/usr/local/lib/rustlib tree/root/.cargo
    cp "$rust/bin/cargo" "$rust/bin/rustc" tree/usr/local/bin
    cp -a "$rust"/lib/*.so* tree/usr/local/lib
    cp -a "$rust/lib/rustlib/x86_64-unknown-linux-gnu" tree/usr/local/lib/rustlib
    cp --remove-destination /etc/ssl/certs/ca-certificates.crt tree/etc/ssl/certs
    cp "${CARGO_HOME:-$HOME/.cargo}/config.toml" tree/root/.cargo 2>/dev/null || true
    tar -C tree -c . | docker import --change 'ENV PATH=/usr/local/bin:/usr/bin' - "$2"
    rm -rf tree
"#;

struct Project(Data);

impl Project {
    fn command(&self, program: impl AsRef<std::ffi::OsStr>, interface: &str) -> Command {
        let mut command = Command::new(program);
        let files = format!(
            "{}:{}",
            project_file("docker-compose.yml").display(),
            self.0.path("lab.yml").display()
        );
        command
            .current_dir(&self.0.0)
            .env("COMPOSE_FILE", files)
            .env("COMPOSE_PROJECT_NAME", "rigboot-test");
        command
            .env("CONFIG_DIR", self.0.path("config"))
            .env("RIGBOOT_IMAGE", "localhost/rigboot-test");
        command.envs([("RUST_IMAGE", RUST_IMAGE), ("DEBIAN_IMAGE", DEBIAN_IMAGE)]);
        command.envs([
            ("INTERFACE", interface),
            ("PLUGINS", "amdgpu,slurm"),
            ("COMPOSE_PROFILES", "team,gateway"),
            ("RANGE", ""),
            ("PROXY", "No"),
            ("ALLOW_OTHER_DHCP", ""),
        ]);
        command
    }

    /// Returns both outputs of Compose, as the error if it fails.
    fn compose(&self, interface: &str, line: &str) -> Result<String, String> {
        let tool =
            if docker("compose version").is_ok() { "docker compose" } else { "docker-compose" };
        output_of(self.command("sh", interface).args(["-c", &format!("{tool} {line} 2>&1")]))
            .map_err(|error| format!("{error:?}"))
    }

    fn rigboot(&self, arguments: &[&str]) -> String {
        output_of(self.command(project_file("rigboot"), "lan0").args(arguments)).unwrap()
    }

    fn clear(&self) {
        let _ = self.compose("", "down --volumes");
        let _ = docker(&format!("rm --force {HOST}"));
    }

    fn inspect_head(&self, format: &str) -> String {
        let id = self.compose("lan0", "ps -q head").unwrap();
        output_of(Command::new("docker").args(["inspect", "--format", format, id.trim()]))
            .unwrap()
            .trim()
            .into()
    }
}

impl Drop for Project {
    fn drop(&mut self) {
        self.clear();
    }
}

fn import_base_images(data: &Data) {
    containers::debian_image();
    if docker(&format!("image inspect {RUST_IMAGE}")).is_err() {
        let root = debian::root_with("trixie", "ca-certificates,gcc,libc6-dev");
        output_of(
            Command::new("sh")
                .current_dir(&data.0)
                .args(["-ec", IMPORT_RUST, "sh"])
                .arg(root)
                .arg(RUST_IMAGE),
        )
        .unwrap();
    }
}

fn assert_runs_jobs(project: &Project) {
    let is_idle = || project.rigboot(&["sinfo"]).contains(" idle ").then_some(());
    assert!(eventually(TIMEOUT / 2, is_idle).is_some(), "{}", project.rigboot(&["job", "nodes"]));
    assert_eq!(project.rigboot(&["srun", "hostname"]), "rig-525400000001\n");
    assert_eq!(project.rigboot(&["srun", "id", "-un"]), "rigboot-user\n");
    project.0.write("batch.sh", "#!/bin/sh\nid -un\n");
    project.rigboot(&["sbatch", "--wait", "-o", "waited.log", "batch.sh"]);
    assert_eq!(project.0.shell("cat waited.log"), "rigboot-user\n");
    let job = project.rigboot(&["sbatch", "--parsable", "batch.sh"]);
    let output = || std::fs::read_to_string(project.0.path(format!("slurm-{}.out", job.trim())));
    rigboot_tests::wait_for_text("rigboot-user", || output().unwrap_or_default());
    project.0.write(
        "job.toml",
        "name = 'count'\nsubtasks = 2\ncommand = ['sh', '-c', 'echo $RIGBOOT_SUBTASK >n.txt']
        output = [{ name = 'n.txt' }]\n[verify.spot]",
    );
    project.rigboot(&["job", "submit", "job.toml"]);
    project.rigboot(&["job", "submit", "job.toml", "--out", "later", "--detach"]);
    project.rigboot(&["job", "status", "2", "--follow"]);
    assert_eq!(project.0.shell("cat {count-results,later}/subtasks/*/n.txt"), "0\n1\n0\n1\n");
}

/// A user's script, which must find the job file of [`assert_runs_jobs`] in her home.
const USERS_SESSION: &str = r#"
    rigboot node list | grep ' up '
    getent hosts rig-525400000001
    [ "$(srun id -u)" = "$(id -u)" ]
    sbatch --wait -o batch.log --wrap 'id -un'
    until grep -x ml1 batch.log; do sleep 1; done
    rigboot job submit job.toml
    rigboot job submit job.toml --local --out here
    [ "$(cat {count-results,here}/subtasks/*/n.txt | xargs)" = '0 1 0 1' ]
    mkdir data && echo mine >data/file
    rigboot volume create mine --from data
    rigboot volume remove mine
    rigboot usage"#;

fn assert_serves_a_user(project: &Project, lab: &Network) {
    let data = &project.0;
    let settings = data.shell("cat config/rigboot.toml");
    let gateway = "[[network]]\ninterface = 'lan0'\ngateway = true";
    data.write("config/rigboot.toml", format!("{settings}\n{gateway}\n{}", data.user_entry("ml1")));
    let log_in = |script: &str| {
        let mut ssh = lab.command("timeout");
        output_of(ssh.args(["600", "ssh"]).args(data.login_arguments("ml1", "ml1", script)))
    };
    let has_home = eventually(TIMEOUT / 5, || log_in("[ $PWD = /home/ml1 ]").ok()).is_some();
    assert!(has_home, "{:?}", project.compose("lan0", "logs login"));
    let job = data.shell("cat job.toml");
    let script = format!("cat >job.toml <<'END'\n{job}\nEND\nset -x{USERS_SESSION}");
    if let Err(error) = log_in(&script) {
        panic!("{error:?}\n{}", project.compose("lan0", "logs slurm login nfs").unwrap());
    }
    rigboot_tests::wait_for_text("volume create mine", || project.rigboot(&["audit"]));

    let on_host = |program| containers::command_in_network_of(HOST, program);
    let _registry = registry::start(data, on_host);
    data.shell(&format!("{LAYOUT} echo 1 >a && tar -czf a.tar.gz a && layout one amd64 a.tar.gz"));
    registry::push(data, on_host, "one", "app");
    let pull = format!(
        "mkdir .docker; echo '{STORED_LOGIN}' >.docker/config.json
        rigboot volume create app --image {REGISTRY}/app; srun cat /volumes/app/a"
    );
    assert!(log_in(&pull).unwrap().ends_with("\n1\n"));
    assert_contains(
        &project.compose("lan0", "logs gateway").unwrap(),
        "is the gateway of 10.77.0.0/24",
    );
}

#[test]
#[ignore = "slow; make test-full runs it"]
fn compose_up_builds_everything_and_boots_a_guest() {
    let project = Project(Data::empty("compose"));
    let data = &project.0;
    let in_lab = format!("{{ network_mode: 'container:{HOST}' }}");
    let services = ["check", "head", "slurm", "jobs", "login", "nfs", "gateway"]
        .map(|name| format!("  {name}: {in_lab}\n"))
        .concat();
    data.write("lab.yml", format!("services:\n{services}"));
    import_base_images(data);
    project.clear();
    docker(&format!("run --detach --rm --name {HOST} --network none {DEBIAN_IMAGE} sleep 7200"))
        .unwrap();
    let lab = containers::network_for(HOST);
    data.write("config/rigboot.toml", "boot.kernel_args = 'console=ttyS0'");
    data.authorise_new_key();

    project.compose("", "build").unwrap();
    assert!(project.compose("", "up --detach").is_err());
    assert_contains(
        &project.compose("", "logs check").unwrap(),
        "this machine has lan0 (10.77.0.1/24)",
    );

    project.compose("lan0", "up --detach").unwrap();
    assert_contains(&project.compose("lan0", "logs builder").unwrap(), "compressing the root");
    let healthy = || (project.inspect_head("{{.State.Health.Status}}") == "healthy").then_some(());
    assert!(
        eventually(TIMEOUT / 5, healthy).is_some(),
        "{:?}",
        project.compose("lan0", "logs head")
    );
    project.rigboot(&["node", "approve", "52:54:00:00:00:01"]);
    let guest = Machine::power_on(&lab, &MachineSpec::new(1, Boot::UefiPxe), &data.0).unwrap();
    let proved = || project.rigboot(&["node", "list"]).contains(" up ").then_some(());
    assert!(eventually_slowly(TIMEOUT, proved).is_some(), "{}", guest.console.tail());
    assert_eq!(
        project.rigboot(&["node", "ssh", "-i", "key", "52:54:00:00:00:01", "hostname"]),
        "rig-525400000001\n"
    );
    assert_runs_jobs(&project);
    assert_serves_a_user(&project, &lab);
    data.write("mine.toml", "name = 'mine'\nversion = '1'\ndelete = ['/etc/motd']");
    project.rigboot(&["plugin", "build", "mine.toml"]);
    assert_contains(&project.rigboot(&["release", "create"]), "amdgpu, mine, pog-miner");
    data.shell("mkdir -p hub/{blobs,snapshot} && echo 1 >hub/blobs/a && ln -s $PWD/hub/blobs/a hub/snapshot");
    assert_contains(
        &project.rigboot(&["volume", "create", "model", "--from", "hub/snapshot"]),
        "1 files",
    );
    data.write("requirements.txt", "six");
    assert_contains(
        &project.rigboot(&["volume", "create", "six", "--pip=requirements.txt"]),
        ": created",
    );
    project.rigboot(&["volume", "remove", "six"]);
    let old = Data::empty("compose-coinboot");
    old.write("server/conf/environment/default.env", "POOL=one");
    assert_contains(
        &project.rigboot(&["import", "coinboot", "../compose-coinboot"]),
        "plain values",
    );
    assert!(data.path("config/env/coinboot-default.env").exists());
    data.write("nodes.csv", "mac,name\n52:54:00:00:00:09,spare");
    project.rigboot(&["import", "nodes", "nodes.csv"]);
    project.rigboot(&["node", "replace", "spare", "52:54:00:00:00:0a"]);
    assert_eq!(
        project.rigboot(&["node", "exec", "-i", "key", "--state", "up", "--", "echo", "here"]),
        "rig-525400000001 (1)\n  here\n"
    );
    assert_contains(&project.rigboot(&["release", "gc"]), "dropped no release");
    project.rigboot(&["backup", "head.tar.zst"]);
    assert_contains(&project.rigboot(&["doctor"]), "no other DHCP server answers on lan0");

    // A later start has no network to build with, and the running node comes back to it.
    project.compose("lan0", "down").unwrap();
    data.write("lab.yml", format!("services:\n{services}  builder: {{ network_mode: none }}\n"));
    project.compose("lan0", "up --detach").unwrap();
    eventually(TIMEOUT / 5, healthy).unwrap();
    eventually(TIMEOUT / 5, proved).unwrap();

    project.compose("lan0", "down --volumes").unwrap();
    data.shell("mv config config-before");
    project.rigboot(&["restore", "head.tar.zst"]);
    project.compose("lan0", "up --detach").unwrap();
    eventually(TIMEOUT / 5, healthy).unwrap();
    eventually(TIMEOUT / 5, proved).unwrap();
}
