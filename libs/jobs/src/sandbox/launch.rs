//! Builds the command line that puts a user's command into its sandbox.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use rigboot_containers::bundle::Bundle;
use rigboot_formats::volume::{VOLUMES, VersionId};
use rigboot_team::accounts::HOMES;

use super::container::{BUNDLE_PATH, Contained, IMAGE_PATH};
use super::directory::{HOME, PRIVATE, WORK, WorkDirectory};
use super::limits::Cores;
use super::volumes::Mounts;
use super::{KEY_VARIABLE, Purpose, RunAs, SYSTEM_PATH, Sandbox, UNBUFFERED};
use crate::rendezvous::Place;

/// The system's programs, their settings, and the description of the hardware.
const SYSTEM: [&str; 9] =
    ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/opt", "/etc", "/sys"];
/// The subtasks of all jobs without an owner are one user to Slurm. Through munge or Slurm's spool,
/// one could read another's key.
const HIDDEN_ON_NODES: [&str; 4] = ["/run/munge", "/run/rigboot", "/run/lock", "/var/lib/slurm"];

/// The standard input is a pipe to the caller. bubblewrap reports the sandbox's process on it.
/// When memory runs out, the kernel is to kill the command and none of the machine's own programs.
const OUTSIDE: &str = r#"echo 1000 >/proc/self/oom_score_adj; exec "$@" 3>&0 4>&0 </dev/null"#;
/// This is process 1. When it ends, the kernel kills all that the command has left running.
const INIT: &str = r#""$@"; exit"#;
/// The line on descriptor 4 tells a command that fails from one that never started.
const INSIDE: &str = r#"
    cd "$1" && PATH=$2 && shift 2 || exit
    command -v "$1" >/dev/null || { echo "there is no such program in $PATH"; exit 127; }
    echo started >&4; exec "$@" 4>&-"#;
const BEFORE_CRUN: &str = r#"
    command -v crun >/dev/null || { echo "an image needs the package crun"; exit 127; }
    echo started >&4; exec "$@" 4>&-"#;
pub(super) const STARTED: &str = "started";

pub(super) const NOT_INHERITED: [&str; 2] = [KEY_VARIABLE, "TMPDIR"];
/// Root's crun needs these to build a container. The command gets none of them.
const CRUNS_CAPABILITIES: [&str; 4] =
    ["CAP_DAC_OVERRIDE", "CAP_MKNOD", "CAP_SETPCAP", "CAP_SYS_ADMIN"];
/// crun refuses to run where it sees both versions of cgroups, although it is to use neither.
const HYBRID_CGROUPS: &str = "/sys/fs/cgroup/unified";

pub(super) struct Launch<'a> {
    pub sandbox: &'a Sandbox,
    pub purpose: Purpose,
    pub directory: &'a WorkDirectory,
    pub cores: Option<&'a Cores>,
    pub has_gpus: bool,
    pub volumes: &'a [VersionId],
    pub mounts: &'a Mounts<'a>,
    /// The listed user who owns the job.
    pub user: Option<&'a str>,
}

impl Launch<'_> {
    /// Returns the home of the job's owner, if the command has it in place of a private one.
    pub fn shared_home(&self) -> Option<String> {
        let user = self.user.filter(|_| self.purpose == Purpose::NodeRun)?;
        Some(format!("{HOMES}/{user}"))
    }

    /// Returns the variables that tell the command who it is.
    pub fn identity(&self) -> BTreeMap<String, String> {
        let names = self
            .user
            .into_iter()
            .flat_map(|user| ["USER", "LOGNAME"].map(|name| (name.into(), user.into())));
        names.chain([("HOME".into(), self.shared_home().unwrap_or(HOME.into()))]).collect()
    }

    pub fn command(
        &self,
        words: &[String],
        environment: &BTreeMap<String, String>,
        contained: Option<&Contained>,
    ) -> Result<Command> {
        // The first programs of the chain may run as root, and must not get an `LD_PRELOAD`.
        for name in environment.keys() {
            let is_ours = name.starts_with("RIGBOOT_")
                || name.starts_with("PARAMETER_")
                || name == UNBUFFERED
                || Place::sets(name);
            ensure!(is_ours, "a job cannot set the variable {name}");
        }
        let mut command = Command::new("/bin/sh");
        command.args(["-c", OUTSIDE, "sandbox"]).current_dir("/");
        if let Some(cores) = self.cores {
            command.args(["taskset", "--cpu-list", &cores.list()]);
        }
        command.args(self.mounts.entry());
        command.args(["bwrap", "--info-fd", "3", "--die-with-parent", "--new-session"]);
        command.args(["--unshare-pid", "--as-pid-1", "--unshare-ipc"]);
        if !matches!(self.purpose, Purpose::NodeRun | Purpose::LocalRun) {
            command.arg("--unshare-net");
        }
        let gpus = self.gpu_devices();
        self.add_mounts(&mut command, &gpus, contained);

        let is_root = nix::unistd::geteuid().is_root();
        if is_root {
            command.args([
                "--cap-drop",
                "ALL",
                "--cap-add",
                "CAP_SETUID",
                "--cap-add",
                "CAP_SETGID",
            ]);
            for capability in CRUNS_CAPABILITIES.iter().filter(|_| contained.is_some()) {
                command.args(["--cap-add", capability]);
            }
        }
        command.args(["--", "/bin/sh", "-c", INIT, "sandbox"]);
        if contained.is_some() {
            command.args(["/bin/sh", "-c", BEFORE_CRUN, "sandbox"]);
            command.args(Bundle::crun(BUNDLE_PATH.as_ref()));
            command.env_clear().env("PATH", SYSTEM_PATH);
            return Ok(command);
        }
        if is_root {
            let RunAs { uid, gid } = self.directory.user;
            let groups =
                Vec::from_iter(groups_for(&gpus, gid).iter().map(u32::to_string)).join(",");
            command.args(["setpriv", "--inh-caps=-all", &format!("--groups={groups}")]);
            command.args([format!("--reuid={uid}"), format!("--regid={gid}")]);
        }
        let node_path = std::env::var_os("PATH").filter(|_| self.purpose == Purpose::NodeRun);
        command.args(["/bin/sh", "-c", INSIDE, "sandbox", WORK]);
        command.arg(node_path.unwrap_or(SYSTEM_PATH.into())).args(words);

        // A node's runner has the node's environment and Slurm's variables, which name the GPUs.
        match self.purpose {
            Purpose::NodeRun => NOT_INHERITED.iter().fold(&mut command, Command::env_remove),
            _ => command.env_clear(),
        };
        command.envs(environment).env("PATH", SYSTEM_PATH).envs(self.identity());
        Ok(command)
    }

    fn add_mounts(&self, command: &mut Command, gpus: &[PathBuf], contained: Option<&Contained>) {
        let mut show = |how: &str, path: &Path| {
            command.arg(how).arg(path).arg(path);
        };
        let mut hidden = self.sandbox.hidden.clone();
        if self.purpose == Purpose::NodeRun {
            show("--dev-bind", "/".as_ref());
            hidden.extend(HIDDEN_ON_NODES.map(PathBuf::from));
        } else {
            SYSTEM.iter().for_each(|path| show("--ro-bind-try", path.as_ref()));
            if self.purpose == Purpose::LocalRun {
                // `/etc/resolv.conf` often is a link into this folder.
                show("--ro-bind-try", "/run/systemd/resolve".as_ref());
            }
            hidden.retain(|path| SYSTEM.iter().any(|system| path.starts_with(system)));
            command.args(["--dev", "/dev"]);
        }
        command.args(["--proc", "/proc", "--perms", "1777", "--tmpfs", "/dev/shm"]);
        hidden.extend(contained.map(|_| HYBRID_CGROUPS.into()));
        if !self.volumes.is_empty() {
            command.args(["--tmpfs", VOLUMES]);
        }
        for path in hidden.iter().filter(|path| path.is_dir()) {
            command.arg("--tmpfs").arg(path);
        }
        let mut bind = |how: &str, outside: &Path, inside: &Path| {
            // bubblewrap would make missing parents that only it may enter.
            for parent in Vec::from_iter(inside.ancestors().skip(1)).into_iter().rev().skip(1) {
                command.args(["--perms", "0755", "--dir"]).arg(parent);
            }
            command.arg(how).arg(outside).arg(inside);
        };
        gpus.iter().for_each(|device| bind("--dev-bind", device, device));
        for path in PRIVATE {
            bind("--bind", &self.directory.outside(path), path.as_ref());
        }
        for (folder, name) in &self.directory.attached {
            bind("--ro-bind", folder, &Path::new(WORK).join(name));
        }
        self.sandbox.shared.iter().for_each(|folder| bind("--bind", folder, folder));
        for id in self.volumes {
            bind("--ro-bind", &self.mounts.paths[id], &Path::new(VOLUMES).join(id.name.as_str()));
        }
        if let Some(Contained { image, bundle, gpus }) = contained {
            bind("--ro-bind", image, IMAGE_PATH.as_ref());
            bind("--bind", bundle.path(), BUNDLE_PATH.as_ref());
            let is_unseen = |path: &&PathBuf| {
                self.purpose != Purpose::NodeRun && !SYSTEM.iter().any(|top| path.starts_with(top))
            };
            for path in gpus.devices.values().chain(gpus.files.values()).filter(is_unseen) {
                bind("--dev-bind-try", path, path);
            }
        }
        if !self.volumes.is_empty() {
            command.args(["--remount-ro", VOLUMES]);
        }
    }

    /// Returns the device files of this machine's GPUs, if the command needs them mounted.
    fn gpu_devices(&self) -> Vec<PathBuf> {
        if !self.has_gpus || !matches!(self.purpose, Purpose::LocalRun | Purpose::Recomputation) {
            return Vec::new();
        }
        let is_gpu = |name: OsString| {
            ["nvidia", "kfd", "renderD"]
                .iter()
                .any(|start| name.to_string_lossy().starts_with(start))
        };
        let entries =
            ["/dev", "/dev/dri"].into_iter().flat_map(std::fs::read_dir).flatten().flatten();
        entries.filter(|entry| is_gpu(entry.file_name())).map(|entry| entry.path()).collect()
    }
}

/// Returns the groups that a command needs in order to open these devices, such as `render`.
pub(super) fn groups_for<'a>(devices: impl IntoIterator<Item = &'a PathBuf>, own: u32) -> Vec<u32> {
    let groups = devices.into_iter().flat_map(std::fs::metadata).map(|device| device.gid());
    Vec::from_iter(BTreeSet::from_iter(groups.filter(|&group| group != 0).chain([own])))
}
