//! What `make dist` packs, used where the checkout cannot be seen.

use std::process::Command;
use std::sync::OnceLock;

use rigboot_formats::command::{CommandError, output_of};
use rigboot_lab::{Boot, Machine, MachineSpec};
use rigboot_tests::containers::{self, docker};
use rigboot_tests::{
    Data, TIMEOUT, assert_contains, eventually, eventually_slowly, programs_directory, project_file,
};
use serde_json::Value;

const HEAD: &str = "rigboot-test-packaged-head";
const IMAGE: &str = "localhost/rigboot-test-systemd";

/// The engine mounts control groups read-only, and some hosts still have their first version.
const START_SYSTEMD: &str = "rm -f /usr/sbin/policy-rc.d; umount --recursive /sys/fs/cgroup
    mount -t cgroup2 none /sys/fs/cgroup; exec /usr/lib/systemd/systemd";

/// Returns a directory with both packages in `out/`, and the tarball unpacked in `tarball/`.
fn dist() -> &'static Data {
    static DIST: OnceLock<Data> = OnceLock::new();
    DIST.get_or_init(|| {
        let data = Data::empty("dist");
        let mut pack = Command::new(project_file("scripts/dist"));
        output_of(pack.arg(programs_directory()).arg(data.path("out"))).unwrap();
        data.shell("mkdir tarball; tar -C tarball --strip-components=1 -xf out/*.tar.gz");
        data
    })
}

/// Returns a directory with the shared cache, so that the builds in it take no time.
fn with_cache(name: &str) -> Data {
    let data = Data::new(name);
    data.link_shared("cache");
    data.shell("rm -r cache/lock artifacts/{images,plugins}");
    data
}

#[test]
fn the_packages_hold_the_programs_their_manuals_and_their_completions() {
    let data = dist();
    data.shell("dpkg-deb --extract out/*.deb deb; diff -r --exclude=systemd deb/usr tarball");
    assert_contains(&data.shell("dpkg-deb --field out/*.deb Depends"), "libc6 (>= ");
    let page = |name| data.shell(&format!("MANWIDTH=200 man -M tarball/share/man {name}"));
    assert_contains(&page("rigboot-release-rollout"), "--canaries");
    assert_contains(&page("rigboot-weights-send"), "--staging-mb");
    let complete = "set +eu; source tarball/share/bash-completion/completions/rigboot
        COMP_WORDS=(rigboot node reb) COMP_CWORD=2; _rigboot rigboot reb node; echo ${COMPREPLY[@]}";
    assert_eq!(data.shell(complete), "reboot\n");
}

#[test]
fn the_tarballs_rigboot_finds_the_node_programs_through_its_link() {
    let data = dist();
    let head = Data::new("dist-plugin");
    let mut build = Command::new(data.path("tarball/bin/rigboot"));
    output_of(build.arg("--data").arg(&head.0).args(["plugin", "build", "pos-worker"])).unwrap();
    assert_contains(&head.rigboot(&["plugin", "list"]), "pos-worker");
}

#[test]
#[ignore = "slow; make test-full runs it"]
fn the_demo_from_the_tarball_ends_with_both_nodes_proved() {
    let data = with_cache("demo");
    let script = r#"mount -t tmpfs none /mnt; mkdir /mnt/installed /mnt/data
        mount --bind "$1" /mnt/installed; mount --bind "$2" /mnt/data; mount -t tmpfs none "$3"
        cd /; exec /mnt/installed/bin/rigboot --data /mnt/data --json demo --once"#;
    let mut demo = Command::new("unshare");
    demo.args(["--mount", "sh", "-ec", script, "sh"]);
    demo.args([dist().path("tarball"), data.0, project_file("tests/..")]);
    let nodes: Value = serde_json::from_str(&output_of(&mut demo).unwrap()).unwrap();
    assert_eq!([&nodes[0]["stage"], &nodes[1]["stage"]], ["proved", "proved"]);
}

/// A bare Debian 13 that runs systemd.
struct Server;

impl Server {
    fn start(data: &Data) -> Self {
        containers::import_image(IMAGE, "dbus,systemd");
        // An interrupted run may have left its container.
        Self::remove();
        let mut run = Command::new("docker");
        run.args(["run", "--detach", "--name", HEAD, "--cgroupns=private", "--tmpfs=/run"]);
        run.args([
            "--cap-add=SYS_ADMIN",
            "--cap-add=NET_ADMIN",
            "--cap-add=DAC_READ_SEARCH",
            "--security-opt=seccomp=unconfined",
            "--security-opt=apparmor=unconfined",
            "--env=container=docker",
        ]);
        run.arg(format!("--volume={}:/var/lib/rigboot", data.0.display()));
        // NFS cannot export a container's own root.
        run.arg(format!("--volume={}:/home", Data::empty("deb-homes").0.display()));
        run.arg(format!("--volume={}:/dist:ro", dist().path("out").display()));
        output_of(run.args([IMAGE, "sh", "-ec", START_SYSTEMD])).unwrap();
        let is_up = || Self::try_run("systemctl is-active multi-user.target").ok();
        assert!(eventually(TIMEOUT / 10, is_up).is_some(), "{:?}", docker(&format!("logs {HEAD}")));
        Self
    }

    fn remove() {
        let _ = docker(&format!("rm --force {HEAD}"));
    }

    fn try_run(script: &str) -> Result<String, CommandError> {
        output_of(Command::new("docker").args(["exec", HEAD, "bash", "-ec", script]))
    }

    #[track_caller]
    fn run(&self, script: &str) -> String {
        Self::try_run(script).unwrap()
    }

    #[track_caller]
    fn wait_until(&self, script: &str) {
        let passed = eventually_slowly(TIMEOUT / 2, || Self::try_run(script).ok()).is_some();
        assert!(passed, "{script}\n{}", self.run("journalctl --lines=40"));
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        Self::remove();
    }
}

#[test]
#[ignore = "slow; make test-full runs it"]
fn the_installed_deb_boots_a_guest_and_its_data_outlives_it() {
    let data = with_cache("deb");
    let server = Server::start(&data);
    let lab = containers::network_for(HEAD);
    let install = "apt-get install --yes --no-install-recommends --reinstall /dist/*.deb";
    server.run(&format!("apt-get update; {install}"));
    data.write(
        "config/rigboot.toml",
        "boot.kernel_args = 'console=ttyS0'\n[[network]]\ninterface = 'lan0'",
    );
    data.write(
        "site.toml",
        "name = 'default'\nextends = 'default'\nscripts = ['echo one >/etc/motd']",
    );
    // The head runs Bash and its renderer for these, within the unit's restrictions.
    data.write("config/env/site.sh", "A=1");
    data.write("config/files/all/etc/issue.j2", "{{ node }}");
    data.authorise_new_key();
    server.run(
        "cd /var/lib/rigboot; rigboot image build site.toml; rigboot plugin build pog-miner
        systemd-analyze verify --man=no /usr/lib/systemd/system/rigboot*
        systemd-analyze security --threshold=20 rigboot.service
        systemctl enable --now rigboot rigboot-daily.timer",
    );
    server.wait_until("rigboot release list");
    let _guest = Machine::power_on(&lab, &MachineSpec::new(1, Boot::Bios), &data.0).unwrap();
    let is_up = "rigboot node list | grep ' up '";
    server.wait_until(is_up);
    let motd = "rigboot node ssh -i /var/lib/rigboot/key rig-525400000001 cat /etc/motd";
    assert_eq!(server.run(&format!("{motd} /etc/issue")), "one\nrig-525400000001");
    assert_eq!(server.run("rigboot release list 2>&1 >/dev/null"), "");
    assert_eq!(server.run("stat -c '%U %a' /var/lib/rigboot/state"), "rigboot 700\n");

    // The daily build takes the operator's profile, and the current release's plugins.
    data.shell("sed -i s/one/two/ site.toml");
    server.run("rigboot plugin build pos-worker; systemctl start rigboot-daily");
    let releases: Value = serde_json::from_str(&server.run("rigboot --json release list")).unwrap();
    assert_eq!(
        [&releases[0]["current_for"][0], &releases[1]["note"]],
        ["default", "daily candidate"]
    );
    assert_eq!(releases[1]["plugins"], releases[0]["plugins"]);
    let root = data.blob_path(&data.manifest("images/default")["root"]);
    assert_eq!(data.shell(&format!("unsquashfs -cat {root:?} etc/motd")), "two\n");

    let process = || server.run("systemctl show --property=MainPID --value rigboot");
    let before = process();
    server.run(install);
    server.wait_until(is_up);
    assert_ne!(process(), before, "an upgrade restarts the head");

    server.run("rigboot backup /root/backup; apt-get purge --yes rigboot");
    assert_eq!(process(), "0\n");
    server.run(&format!("{install}; systemctl start rigboot"));
    server.wait_until(is_up);

    server.run(
        "systemctl stop rigboot; cd /var/lib/rigboot; rm -r config artifacts state
        rigboot restore /root/backup; systemctl start rigboot",
    );
    server.wait_until(is_up);

    // All that the Slurm service needs of the plugin is its name.
    data.write("slurm.toml", "name = 'slurm'\nversion = '1'\ndelete = ['/etc/issue']");
    server.run(
        "apt-get install --yes --no-install-recommends bubblewrap munge slurm-client slurmctld
        systemctl disable --now munge slurmctld
        rigboot plugin build /var/lib/rigboot/slurm.toml; rigboot release create --promote
        systemctl enable --now rigboot-slurm",
    );
    server.wait_until("rigboot job nodes");

    let user = data.user_entry("ml1");
    data.shell(&format!("cat >>config/rigboot.toml <<'END'\n\ngateway = true\n{user}END"));
    server.run(
        "apt-get install --yes --no-install-recommends crun iptables nfs-ganesha nfs-ganesha-vfs nftables openssh-server
        systemctl disable --now nfs-ganesha.service rpcbind.socket rpcbind.service",
    );
    // The gateway must lead the guest nowhere.
    docker(&format!("network disconnect bridge {HEAD}")).unwrap();
    server.run("systemctl enable --now rigboot-login rigboot-nfs rigboot-gateway rigboot-hosts");
    server.run("rigboot node approve rig-525400000001");
    let script = "[ $PWD = /home/ml1 ]; sinfo; getent hosts rig-525400000001; rigboot node list
        if ls /var/lib/rigboot/config; then exit 1; fi";
    let log_in = || output_of(lab.command("ssh").args(data.login_arguments("ml1", "ml1", script)));
    assert!(eventually_slowly(TIMEOUT / 5, || log_in().ok()).is_some(), "{:?}", log_in());
    server.wait_until("rigboot node ssh -i /var/lib/rigboot/key rig-525400000001 stat /home/ml1");
    server.wait_until("journalctl -u rigboot-gateway | grep 'is the gateway of 10.77.0.0/24'");
    server.run("systemctl is-active rigboot-hosts rigboot-nfs");
}
