//! Shows the node's name, address and state above the console's login prompt.

use std::net::SocketAddr;
use std::time::Duration;

use rigboot_delivery::client::address_towards;
use rigboot_delivery::files;
use rigboot_formats::QuietLog;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::programs::run_and_log;

const BANNER: &str = "/etc/issue.d/rigboot.issue";
/// The name and the address can change without a word from the head.
const PERIOD: Duration = Duration::from_secs(10);

/// How the node stands with the head, as far as the node knows.
#[derive(Clone, Copy)]
pub enum Standing {
    Unreachable,
    Unproved,
    Working,
    Stopped,
}

impl Standing {
    fn describe(self) -> &'static str {
        match self {
            Self::Unreachable => "cannot reach the head",
            Self::Unproved => "waiting for its proof",
            Self::Working => "proved, and takes work",
            Self::Stopped => "takes no work; run `rigboot node show` on the head",
        }
    }
}

pub async fn show(mut standing: watch::Receiver<Standing>, head: SocketAddr) {
    let mut shown = String::new();
    let mut log = QuietLog::default();
    loop {
        let name = nix::unistd::gethostname().unwrap_or_default();
        let address = address_towards(head).map_or("none".into(), |own| own.to_string());
        let state = standing.borrow_and_update().describe();
        let banner =
            format!("Rigboot node {}\nAddress: {address}\nState: {state}\n\n", name.display());
        if banner != shown {
            match files::replace(BANNER, 0o644, &banner) {
                Ok(()) => _ = run_and_log("agetty", &["--reload"]).await,
                Err(error) => log.say(format!("{error:#}")),
            }
            shown = banner;
        }
        let _ = timeout(PERIOD, standing.changed()).await;
    }
}
