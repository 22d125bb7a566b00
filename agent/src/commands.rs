//! Carries out the head's commands to the node as a whole.

use std::time::Duration;

use anyhow::{Result, bail};
use rigboot_formats::command::output_of_async;
use rigboot_formats::node_paths::{APPLY_ARGUMENT, STAGE2, WORK_TARGET};
use rigboot_formats::wire::FromAgent;
use tokio::process::Command;

use crate::programs::run_and_log;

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
    run_and_log("systemctl", &["start", "--no-block", WORK_TARGET]).await;
}

pub async fn stop_work() {
    run_and_log("sh", &["-c", STOP_WORK, WORK_TARGET]).await;
}

/// Stops the work, and then runs `systemctl VERB`.
pub async fn shut_down(verb: &str) {
    stop_work().await;
    run_and_log("systemctl", &[verb, "--no-block", "--check-inhibitors=no"]).await;
}

pub async fn apply(restart: Vec<String>) -> FromAgent {
    let steps = async {
        run(Command::new(STAGE2).arg(APPLY_ARGUMENT)).await?;
        run(Command::new("systemctl").arg("daemon-reload")).await?;
        run(Command::new("sh").args(["-c", RESTART, WORK_TARGET]).args(restart)).await
    };
    FromAgent::Applied { error: steps.await.err().map(|error| format!("{error:#}")) }
}

/// The scripts above write whole messages for the operator, so those are passed on as they are.
async fn run(command: &mut Command) -> Result<()> {
    match output_of_async(command, b"", Some(STEP_TIME)).await {
        Ok(_) => Ok(()),
        Err(error) if error.tail().is_empty() => Err(error.into()),
        Err(error) => bail!(error.tail()),
    }
}
