//! Real Slurm on simulated nodes. Each machine is a throw-away copy of one Debian 13 tree.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use rigboot_formats::command::output_of;
use rigboot_formats::wire::NodeSettings;
use rigboot_lab::{Network, Process};
use serde_json::Value;

use crate::agent::Rig;
use crate::{
    Data, Site, TIMEOUT, debian, eventually, failure_of, programs_directory, project_file,
};

const PACKAGES: &str = "bubblewrap,crun,libnss-systemd,munge,netpbm,openssh-server,povray,procps,python3-numpy,\
     slurm-client,slurmctld,slurmd,squashfuse";

/// The arguments are the tree, the data directory, the programs, the examples, the host name, and a
/// script. The script runs as the first process, so all that it starts ends with it.
const ENTER: &str = r#"
    hostname "$5"
    tree=$1 scratch=$2/scratch
    mkdir -p "$scratch" && mount -t tmpfs scratch "$scratch" && cd "$scratch"
    mkdir upper work root
    mount -t overlay -o "lowerdir=$tree,upperdir=upper,workdir=work" root root
    echo "127.0.1.1 $5" >>root/etc/hosts
    mkdir root/data root/examples
    mount -t proc proc root/proc && mount --rbind /dev root/dev && mount --rbind /sys root/sys
    mount --bind "$2" root/data && mount --bind -o ro "$4" root/examples
    # All machines share the listed users and their homes, as the agent and NFS would have it.
    mkdir -p "$2/userdb" "$2/homes" root/etc/userdb
    mount --bind "$2/userdb" root/etc/userdb && mount --bind "$2/homes" root/home
    for program in rigboot rigboot-job; do
        touch "root/usr/bin/$program" && mount --bind "$3/$program" "root/usr/bin/$program"
    done
    # A real node does not know the head's users either.
    [ "$5" != head ] || { echo ml:x:1000:1000::/data/home:/bin/sh >>root/etc/passwd && echo ml:x:1000: >>root/etc/group; }
    # Below a mere chroot, the kernel lets no job create a user namespace.
    cd root && pivot_root . mnt && umount --lazy /mnt
    exec env -i PATH=/usr/local/bin:/usr/bin:/usr/sbin RIGBOOT_DATA=/data SLURM_CONF=/data/jobs/slurm.conf \
        bash -ec 'as_ml() { setpriv --reuid=ml --regid=ml --init-groups "$@"; }
            as_listed() { setpriv --reuid="$1" --regid="$1" --init-groups env -C "/home/$1" HOME="/home/$1" "${@:2}"; }
            '"cd /data; $6; exit"
"#;

/// This does what the plugin's units do, but without cgroups, since a simulated node has none.
const JOIN: &str = r#"
    unset SLURM_CONF
    mkdir -p /run/munge /run/rigboot/secrets
    install -m 600 "$HOSTNAME/credentials.json" /run/rigboot
    install -m 600 "$HOSTNAME/munge.key" /run/rigboot/secrets/munge-key
    # Users' homes are on the head alone.
    mkdir -p /data/home && mount -t tmpfs -o mode=755 none /data/home
    mount -t tmpfs none /dev/shm
    printf 'ProctrackType=proctrack/linuxproc\nTaskPlugin=task/none\n' >/etc/slurm/site.conf
    echo CgroupPlugin=disabled >/etc/slurm/cgroup.conf
    munged --force --key-file=/run/rigboot/secrets/munge-key
    rigboot-job forward &
    rigboot-job join
"#;

fn tree() -> &'static Path {
    static TREE: OnceLock<PathBuf> = OnceLock::new();
    TREE.get_or_init(|| debian::root_with("trixie", PACKAGES))
}

/// Runs a script as root in `/data`, on a machine with Slurm and the examples' programs. The shell
/// function `as_ml` runs a command as `ml`, an ordinary user of the head, and `as_listed NAME` runs
/// one in the home of a listed user.
pub fn machine(network: &Network, data: &Data, name: &str, script: &str) -> Command {
    let mut command = network.command("unshare");
    command.args(["--mount", "--uts", "--pid", "--fork", "--kill-child", "sh", "-ec", ENTER, "sh"]);
    command.args([tree(), &data.0, &programs_directory()]);
    command.arg(project_file("examples/jobs")).args([name, script.trim()]);
    command
}

/// Names the nodes `rig1` and so on, and trusts the first.
pub fn node_entries(count: u8) -> String {
    let entry = |n| {
        format!("[[node]]\nmac = '02:00:00:00:00:{n:02x}'\nname = 'rig{n}'\ntrusted = {}\n", n == 1)
    };
    (1..=count).map(entry).collect()
}

impl Site {
    /// Simulated nodes unpack nothing, so all that counts is the plugin's name.
    pub fn release_empty_slurm_plugin(&self) {
        self.data.build_plugin("slurm", "delete = ['/etc/motd']");
        self.data.rigboot(&["release", "create", "--promote"]);
    }

    pub fn on_head(&self, script: &str) -> Command {
        machine(&self.network, &self.data, "head", script)
    }

    /// Returns a command that runs a user's script on the head, and ends the script if it hangs.
    fn user_command(&self, script: &str) -> Command {
        let inner = self.on_head(script);
        let mut timeout = Command::new("timeout");
        timeout.args(["--foreground", "--signal=KILL", &TIMEOUT.as_secs().to_string()]);
        timeout.arg(inner.get_program()).args(inner.get_args());
        timeout
    }

    /// Returns the output of a user's script that must succeed.
    #[track_caller]
    pub fn as_user(&self, script: &str) -> String {
        output_of(&mut self.user_command(script)).unwrap()
    }

    /// Returns both outputs of a user's script that must fail.
    #[track_caller]
    pub fn failure_as_user(&self, script: &str) -> String {
        failure_of(&mut self.user_command(script))
    }

    /// Dropping the process kills Slurm as a power cut would.
    pub fn start_slurm(&self, log: &str) -> Process {
        Process::start(&mut self.on_head("rigboot slurm"), &self.data.path(log)).unwrap()
    }

    /// Starts slurmd on a node that has booted, after the script `setup`.
    pub fn join_slurm(&self, rig: &Rig, setup: &str) -> Process {
        let fetched = eventually(TIMEOUT, || rig.settings.lock().last().cloned()).unwrap();
        let NodeSettings { name, secrets, .. } = serde_json::from_value(fetched).unwrap();
        self.data.write(&format!("{name}/munge.key"), &secrets[&"munge-key".parse().unwrap()]);
        let credentials = serde_json::to_vec(&*rig.credentials.lock()).unwrap();
        self.data.write(&format!("{name}/credentials.json"), credentials);
        let mut node =
            machine(&rig.node.host, &self.data, name.as_str(), &format!("{setup}{JOIN}"));
        Process::start(&mut node, &self.data.path(format!("{name}/slurmd.log"))).unwrap()
    }

    /// Waits for a line of `sinfo` with this start. A line has a node, its state and the reason.
    #[track_caller]
    pub fn wait_for_sinfo(&self, start: &str) {
        let sinfo = || output_of(&mut self.on_head("[ -e $SLURM_CONF ]; sinfo -hN -o '%N %t %E'"));
        let shows_it = || sinfo().ok()?.lines().any(|line| line.starts_with(start)).then_some(());
        assert!(eventually(TIMEOUT / 2, shows_it).is_some(), "no {start:?} in {:?}", sinfo());
    }
}

impl Data {
    pub fn job_report(&self, folder: &str) -> Value {
        rigboot_delivery::files::read_json(self.path(folder).join("report.json")).unwrap()
    }
}
