//! Runs the programs whose failure must not stop the agent.

use rigboot_formats::command::run_async;
use tokio::process::Command;

/// Returns the standard output whatever the exit status, because systemctl answers with both.
/// Errors go to the agent's own log.
pub async fn run_and_log(program: &str, arguments: &[&str]) -> String {
    match run_async(Command::new(program).args(arguments), b"", None).await {
        Ok(output) => {
            eprint!("{}", String::from_utf8_lossy(&output.stderr));
            String::from_utf8_lossy(&output.stdout).trim().to_owned()
        }
        Err(error) => {
            eprintln!("{error}");
            String::new()
        }
    }
}
