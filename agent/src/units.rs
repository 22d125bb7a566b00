//! Follows Rigboot's workers and the operator's, and tells a crash loop from a restart.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use rigboot_formats::node_paths::WORK_TARGET;
use rigboot_formats::wire::Unit;
use tokio::sync::watch;

use crate::programs::run_and_log;
use crate::startup::StartupStatus;

const POLL: Duration = Duration::from_secs(15);
const LOOP_RESTARTS: usize = 3;
const LOOP_TIME: Duration = Duration::from_secs(600);

const SHOW: &str = r#"exec systemctl show --property=Id,SubState,NRestarts -- 'rigboot-*.service' \
    $(systemctl show --value --property=Wants,Requires "$0")"#;

/// Holds each unit's count of restarts, and the times at which the last few were seen.
#[derive(Default)]
struct Restarts(HashMap<String, (u32, VecDeque<Instant>)>);

impl Restarts {
    fn read(&mut self, listing: &str, now: Instant) -> Vec<Unit> {
        let mut unit = |stanza: &str| {
            let field = |name| stanza.lines().find_map(|line| line.strip_prefix(name));
            let name = field("Id=")?;
            let state = field("SubState=")?;
            let restarts: u32 = field("NRestarts=")?.parse().ok()?;
            let (before, times) = self.0.entry(name.into()).or_default();
            // A restart by hand sets the count back.
            match restarts.checked_sub(std::mem::replace(before, restarts)) {
                Some(more) => times.extend((0..more).map(|_| now).take(LOOP_RESTARTS)),
                None => times.clear(),
            }
            times.retain(|&time| now < time + LOOP_TIME);
            let crash_looping = state == "failed" || times.len() >= LOOP_RESTARTS;
            Some(Unit { name: name.into(), state: state.into(), restarts, crash_looping })
        };
        let mut units = Vec::from_iter(listing.split("\n\n").filter_map(&mut unit));
        units.sort_by(|a, b| a.name.cmp(&b.name));
        units.dedup();
        units
    }
}

pub async fn watch(units: watch::Sender<Vec<Unit>>, mut status: watch::Receiver<StartupStatus>) {
    let _ = status.wait_for(|status| status.devices.is_some()).await;
    let mut restarts = Restarts::default();
    loop {
        let now =
            restarts.read(&run_and_log("sh", &["-c", SHOW, WORK_TARGET]).await, Instant::now());
        units.send_if_modified(|known| std::mem::replace(known, now) != *known);
        tokio::time::sleep(POLL).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn three_restarts_in_ten_minutes_are_a_loop_until_it_holds_or_is_restarted_by_hand() {
        let mut restarts = Restarts::default();
        let start = Instant::now();
        let mut looping = |minute: u64, count: u32, state: &str| {
            let listing = format!(
                "Id=a.mount\nSubState=x\n\nNRestarts={count}\nId=a.service\nSubState={state}"
            );
            let units = restarts.read(&listing, start + Duration::from_secs(60 * minute));
            assert_eq!((units.len(), units[0].restarts), (1, count));
            units[0].crash_looping
        };
        let seen = [(0, 2), (11, 3), (12, 5), (23, 5), (24, 900), (25, 0)];
        assert_eq!(
            seen.map(|(minute, count)| looping(minute, count, "running")),
            [false, false, true, false, true, false]
        );
        assert!(looping(26, 0, "failed"));
    }
}
