//! What the services have in common: polling, signals and child daemons.

use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::process::Command;
use tokio::signal::unix::{SignalKind, signal};

/// A service looks for changes in `services/` this often.
pub const POLL: Duration = Duration::from_secs(1);

pub fn require_root() -> Result<()> {
    ensure!(nix::unistd::geteuid().is_root(), "run this as root");
    Ok(())
}

/// Returns a command for a daemon that gets SIGTERM when this process ends, however it ends.
/// The kernel sends that signal when the spawning thread ends, so spawn it from the main task.
pub fn bound_to_us(program: &str) -> Command {
    let mut command = Command::new("setpriv");
    command.args(["--pdeathsig", "TERM", "--", program]);
    command
}

/// Waits for SIGTERM or SIGINT.
pub async fn stop_signal() -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    tokio::select! {
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    }
}
