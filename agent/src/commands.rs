//! Carries out the head's orders to the node as a whole.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rigboot_formats::node_paths::{APPLY_ARGUMENT, STAGE2, WORK_TARGET};
use rigboot_formats::wire::FromAgent;
use tokio::process::Command;

use crate::startup::output_of;

const STEP_TIME: Duration = Duration::from_secs(240);

/// A target does not stop what it merely wants, and systemd does not stop what a proof has frozen.
const STOP_WORK: &str = r#"systemctl --quiet is-active "$0" || exit 0
units=$(systemctl show --value --property=Wants,Requires "$0")
for unit in $units; do systemctl thaw -- "$unit" 2>/dev/null; done
systemctl stop --no-block -- "$0" $units"#;

/// Work that waits for a proof stays stopped, but a unit that has failed gets another chance.
const RESTART: &str = r#"for unit; do
    [ "$(systemctl show --value --property=LoadState -- "$unit")" = loaded ] || { echo "it has no unit $unit" >&2; exit 1; }
    if systemctl --quiet is-failed -- "$unit"; then verb=restart; else verb=try-restart; fi
    case " $(systemctl show --value --property=WantedBy,RequiredBy -- "$unit" | xargs) " in
    *" $0 "*) systemctl --quiet is-active "$0" || verb=try-restart ;;
    esac
    systemctl reset-failed -- "$unit" 2>/dev/null
    systemctl "$verb" -- "$unit" || exit
done"#;

pub async fn start_work() {
    output_of("systemctl", &["start", "--no-block", WORK_TARGET]).await;
}

pub async fn stop_work() {
    output_of("sh", &["-c", STOP_WORK, WORK_TARGET]).await;
}

/// `verb` is systemctl's.
pub async fn shut_down(verb: &str) {
    stop_work().await;
    output_of("systemctl", &[verb, "--no-block", "--check-inhibitors=no"]).await;
}

pub async fn apply(restart: Vec<String>) -> FromAgent {
    let steps = async {
        run(Command::new(STAGE2).arg(APPLY_ARGUMENT)).await?;
        run(Command::new("systemctl").arg("daemon-reload")).await?;
        run(Command::new("sh").args(["-c", RESTART, WORK_TARGET]).args(restart)).await
    };
    FromAgent::Applied { error: steps.await.err().map(|error| format!("{error:#}")) }
}

async fn run(command: &mut Command) -> Result<()> {
    let output = tokio::time::timeout(STEP_TIME, command.kill_on_drop(true).output()).await;
    let output = output.context("it takes too long")??;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}
