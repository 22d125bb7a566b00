//! `rigboot login`: an SSH server that admits the listed users, and nobody else.
//!
//! It has a port and settings of its own, so the machine's own SSH server stays as it is.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use rigboot_delivery::files;
use rigboot_formats::DataDir;
use rigboot_formats::command::output_of;
use rigboot_team::accounts::USERS_GROUP;
use rigboot_team::userdb::KEYS_FILE;

use crate::daemon::{bound_to_us, require_root, stop_signal};
use crate::{accounts, hosts};

const SSHD: &str = "/usr/sbin/sshd";

/// Runs until SIGTERM or SIGINT arrives, or until the SSH server ends.
pub async fn serve(data: &DataDir, port: u16, slurm_settings: &Path) -> Result<()> {
    require_root()?;
    ensure!(Path::new(SSHD).exists(), "there is no {SSHD}; install openssh-server");
    DirBuilder::new().recursive(true).mode(0o700).create(data.login())?;
    let settings = data.login().join("sshd_config");
    let text = sshd_settings(port, &host_key(data)?, data.root(), slurm_settings)?;
    files::replace(&settings, 0o600, text)?;
    // sshd confines its unprivileged half to this folder.
    fs::create_dir_all("/run/sshd")?;
    let sshd = bound_to_us(SSHD).args(["-D", "-e", "-f"]).arg(settings).spawn();
    let mut sshd = sshd.context("cannot run sshd")?;
    tokio::select! {
        stopped = stop_signal() => stopped,
        status = sshd.wait() => bail!("sshd has ended ({})", status?),
        never = accounts::follow(data) => match never {},
        never = hosts::follow(data) => match never {},
    }
}

fn host_key(data: &DataDir) -> Result<PathBuf> {
    let key = data.login().join("ssh_host_ed25519_key");
    if !key.try_exists()? {
        let options = ["-q", "-t", "ed25519", "-N", "", "-C", "rigboot", "-f"];
        output_of(Command::new("ssh-keygen").args(options).arg(&key))?;
    }
    let fingerprint = output_of(Command::new("ssh-keygen").arg("-lf").arg(&key))?;
    eprintln!("the host key is {}", fingerprint.trim());
    Ok(key)
}

/// Only the keys of a user's entry count, so that removing one there ends its access.
fn sshd_settings(port: u16, host_key: &Path, data: &Path, slurm_settings: &Path) -> Result<String> {
    let [host_key, data, slurm_settings] = [host_key, data, slurm_settings].map(Path::display);
    ensure!(
        !data.to_string().contains(['"', '\\', '\n']),
        "sshd cannot take the path {data}; move the data directory"
    );
    Ok(format!(
        r#"# `rigboot login` writes this as it starts.
Port {port}
HostKey "{host_key}"
PidFile none
AllowGroups {USERS_GROUP}
PermitRootLogin no
AuthenticationMethods publickey
AuthorizedKeysFile {KEYS_FILE}
UsePAM yes
PrintMotd no
ClientAliveInterval 60
AcceptEnv LANG LC_*
SetEnv "RIGBOOT_DATA={data}" "SLURM_CONF={slurm_settings}"
Subsystem sftp internal-sftp
"#
    ))
}
