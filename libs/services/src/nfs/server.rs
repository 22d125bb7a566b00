//! One run of nfs-ganesha.

use std::collections::BTreeSet;
use std::fs;
use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rigboot_delivery::files;
use rigboot_formats::DataDir;
use rigboot_formats::command::output_of;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, ChildStderr, Command};

use super::jail::{Jail, STATE};
use crate::daemon::POLL;

const GANESHA: &str = "/usr/bin/ganesha.nfsd";
const PORT: u16 = 2049;
const SETTINGS_FILE: &str = "ganesha.conf";
/// The server ends with its parent, however that ends. Its records are always up to date, so it
/// has nothing to save.
const BOUND_TO_PARENT: [&str; 4] = ["setpriv", "--pdeathsig", "KILL", "--"];

/// This runs in the bundle, with mounts of its own.
///
/// Ganesha opens handles through the first mount that it finds of an export's file system, and
/// it ignores a tmpfs. So only a tmpfs may lie above the ID-mapped mounts.
const START: &str = r#"
    mount -t tmpfs -o mode=755,size=1M rigboot root
    mkdir root/etc root/tmp
    cp /etc/netconfig root/etc
    ln -s /proc/mounts root/etc/mtab
    ln -s usr/bin usr/lib usr/lib64 root
    # crun refuses to run where it sees both versions of cgroups, although it is to use neither.
    [ ! -e /sys/fs/cgroup/unified ] || mount -t tmpfs none /sys/fs/cgroup
    rm -rf crun
    exec crun --cgroup-manager=disabled --root "$PWD/crun" run --no-new-keyring --pid-file pid nfs
"#;

/// Ganesha complains of missing parts that Rigboot has no use for.
const NOISE: [&str; 10] = [
    ":DBUS :",
    ":LOG :",
    ":NFS CB :",
    ":TIRPC :",
    "Allow_Set_Io_Flusher_Fail",
    "Cannot register NFS V4",
    "DIRECTORY_SERVICES",
    "PR_SET_IO_FLUSHER",
    "RADOS",
    "nfs_rpc_cb_init_ccache",
];

pub fn require_programs() -> Result<()> {
    for (program, option) in [("crun", "--version"), (GANESHA, "-v")] {
        output_of(std::process::Command::new(program).arg(option))
            .context("install crun, nfs-ganesha and nfs-ganesha-vfs")?;
    }
    Ok(())
}

/// Dropping this ends the server.
pub struct Server {
    pub jail: Jail,
    crun: Child,
    ganesha: Pid,
    state: PathBuf,
    settings: String,
}

impl Server {
    pub async fn start(
        data: &DataDir,
        jail: Jail,
        settings: String,
        clients: &BTreeSet<Ipv4Addr>,
    ) -> Result<Self> {
        TcpListener::bind((Ipv4Addr::UNSPECIFIED, PORT)).with_context(|| {
            format!(
                "cannot have port {PORT}; stop the other NFS server, such as nfs-ganesha.service"
            )
        })?;
        let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;

        let (bundle, state) = (data.nfs().join("bundle"), data.nfs().join("state"));
        files::replace(state.join(SETTINGS_FILE), 0o600, &settings)?;
        forget_all_but(clients, &state);
        let line =
            format!("{GANESHA} -F -L STDERR -N NIV_WARN -p /tmp/pid -f {STATE}/{SETTINGS_FILE}");
        let words = Vec::from_iter(BOUND_TO_PARENT.into_iter().chain(line.split(' ')));
        files::replace(
            bundle.join("config.json"),
            0o600,
            jail.to_json(&words, &state).to_string(),
        )?;
        fs::create_dir_all(bundle.join("root"))?;
        let _ = fs::remove_file(bundle.join("pid"));

        let mut command = Command::new(BOUND_TO_PARENT[0]);
        command.args(&BOUND_TO_PARENT[1..]).args(["unshare", "--mount", "sh", "-ec", START]);
        command.current_dir(&bundle).stdin(Stdio::null()).stderr(Stdio::piped());
        let mut crun = command.kill_on_drop(true).spawn().context("cannot run setpriv")?;
        let log = tokio::spawn(pass_on(crun.stderr.take().context("no pipe")?));
        let ganesha = loop {
            if let Ok(pid) = files::read_json(bundle.join("pid")) {
                break pid;
            }
            if crun.try_wait()?.is_some() {
                log.await?;
                bail!(
                    "cannot start the NFS server; it needs CAP_SYS_ADMIN, and the homes on a local file system with ID-mapped mounts, such as ext4, XFS or Btrfs"
                );
            }
            tokio::time::sleep(POLL / 20).await;
        };
        jail.require_maps_in(ganesha)?;
        Ok(Self { jail, crun, ganesha: Pid::from_raw(ganesha), state, settings })
    }

    pub fn require_running(&mut self) -> Result<()> {
        let status = self.crun.try_wait()?;
        ensure!(status.is_none(), "the NFS server has ended ({})", status.unwrap_or_default());
        Ok(())
    }

    /// Changes the exports and their clients. No connection or open file is lost.
    pub fn reload(&mut self, settings: String) -> Result<()> {
        if settings != self.settings {
            files::replace(self.state.join(SETTINGS_FILE), 0o600, &settings)?;
            kill(self.ganesha, Signal::SIGHUP)?;
            self.settings = settings;
        }
        Ok(())
    }

    /// Returns when the port is free.
    pub async fn stop(mut self) -> Result<()> {
        kill(self.ganesha, Signal::SIGKILL)?;
        Ok(self.crun.wait().await.map(drop)?)
    }
}

async fn pass_on(log: ChildStderr) {
    let mut lines = BufReader::new(log).split(b'\n');
    while let Ok(Some(line)) = lines.next_segment().await {
        let line = String::from_utf8_lossy(&line);
        if !NOISE.iter().any(|noise| line.contains(noise)) {
            eprintln!("{line}");
        }
    }
}

/// After a start, no file can be opened until each recorded client is back, or for 90 seconds.
/// This removes the records of machines that may not come back.
fn forget_all_but(clients: &BTreeSet<Ipv4Addr>, state: &Path) {
    let entries_in = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten();
    let folders = ["v4old", "v4recov"].into_iter().flat_map(|name| entries_in(state.join(name)));
    for record in folders.flat_map(|folder| entries_in(folder.path())) {
        let name = record.file_name().to_string_lossy().into_owned();
        let address = name.trim_start_matches("::ffff:").split('-').next().unwrap_or_default();
        if address.parse::<Ipv4Addr>().is_ok_and(|address| !clients.contains(&address)) {
            let _ = fs::remove_dir_all(record.path());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_records_of_present_clients_outlast_a_start() {
        let state = tempfile::tempdir().unwrap();
        let records = ["::ffff:10.0.0.5", "::ffff:10.0.0.50", "10.0.0.6"].map(|from| {
            state.path().join(format!("v4recov/node0/{from}-(19:Linux NFSv4.2 rig-1)"))
        });
        records.iter().for_each(|record| fs::create_dir_all(record).unwrap());
        forget_all_but(&[Ipv4Addr::new(10, 0, 0, 5)].into(), state.path());
        assert_eq!(records.map(|record| record.exists()), [true, false, false]);
    }
}
