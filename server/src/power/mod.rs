//! Rebooting, powering off, waking, and cycling outlets.

mod recovery;
mod switches;

use std::collections::{HashSet, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, bail};
pub use recovery::recover;
use rigboot_formats::Mac;
use rigboot_formats::text::printable;
use rigboot_formats::wire::{MAX_DETAIL_CHARS, Stage, ToAgent};
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, Semaphore};

use crate::api::types::EventKind;
use crate::store::feed::{self, News};
use crate::store::{boots, nodes};
use crate::{Head, unix_ms};

/// For stopping the work, the firmware's self-test, and a switch's port to come up.
const SHUTDOWN_MS: u64 = 5 * 60 * 1000;
const HOOKS_AT_ONCE: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Shutdown {
    Reboot,
    PowerOff,
}

impl From<Shutdown> for ToAgent {
    fn from(how: Shutdown) -> Self {
        match how {
            Shutdown::Reboot => Self::Reboot,
            Shutdown::PowerOff => Self::PowerOff,
        }
    }
}

/// The order that ends a boot.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Ending {
    pub how: Shutdown,
    pub at_ms: u64,
}

impl Ending {
    pub fn lapses_ms(self) -> u64 {
        self.at_ms + SHUTDOWN_MS
    }

    pub fn is_due(self, now_ms: u64) -> bool {
        now_ms < self.lapses_ms()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Switch {
    Wake,
    Cycle,
}

#[derive(Default)]
struct Waiting {
    /// Each with whether it is dropped should the node return meanwhile.
    order: VecDeque<(Mac, Switch, bool)>,
    members: HashSet<(Mac, Switch)>,
}

/// What switches a machine on waits its turn here, so that a container's fuses hold.
#[derive(Default)]
pub struct Queue {
    waiting: Mutex<Waiting>,
    added: Notify,
}

impl Queue {
    fn waiting(&self) -> MutexGuard<'_, Waiting> {
        self.waiting.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn push(&self, mac: Mac, switch: Switch, unless_back: bool) {
        let mut waiting = self.waiting();
        if waiting.members.insert((mac, switch)) {
            waiting.order.push_back((mac, switch, unless_back));
            self.added.notify_one();
        }
    }

    fn pop(&self) -> Option<(Mac, Switch, bool)> {
        let mut waiting = self.waiting();
        let next = waiting.order.pop_front()?;
        waiting.members.remove(&(next.0, next.1));
        Some(next)
    }

    fn holds(&self, mac: Mac) -> bool {
        let waiting = self.waiting();
        [Switch::Wake, Switch::Cycle].iter().any(|&switch| waiting.members.contains(&(mac, switch)))
    }
}

pub async fn switch_in_turn(head: Arc<Head>) {
    let hooks = Arc::new(Semaphore::new(HOOKS_AT_ONCE));
    loop {
        let turn = hooks.clone().acquire_owned().await;
        let Some((mac, switch, unless_back)) = head.power.pop() else {
            head.power.added.notified().await;
            continue;
        };
        if unless_back
            && !head.overview.index().get(mac).is_some_and(|entry| recovery::is_missing(entry))
        {
            continue;
        }
        let (own, pause) =
            (head.clone(), Duration::from_millis(head.config().power.stagger_ms.0.into()));
        tokio::spawn(async move {
            let (what, outcome) = match switch {
                Switch::Wake => {
                    ("wake", switches::wake(&own, mac).await.map(|()| "sent Wake-on-LAN"))
                }
                Switch::Cycle => {
                    ("cycle", switches::cycle(&own, mac).await.map(|()| "cycled its outlet"))
                }
            };
            own.tell_of_power(
                mac,
                what,
                outcome.map_err(|error| format!("cannot {what} it: {error:#}")),
            );
            drop(turn);
        });
        tokio::time::sleep(pause).await;
    }
}

impl Head {
    /// Into the feed, the head's log and the node's.
    fn tell_of_power(&self, mac: Mac, what: &'static str, outcome: Result<&str, String>) {
        let failure = outcome.is_err();
        let detail = printable(outcome.as_deref().unwrap_or_else(String::as_str), MAX_DETAIL_CHARS);
        if self.news.admits() {
            tracing::info!("{}: {detail}", self.config().nodes.name_of(mac));
        }
        if let Some((_, boot)) = self
            .roster
            .traits(mac)
            .address
            .and_then(|address| self.logs.boot_at(address))
            .filter(|(own, _)| *own == mac)
        {
            self.logs.append(mac, boot, "head", &detail);
        }
        drop(self.store.run(move |database| {
            feed::add(
                database,
                &News { kind: EventKind::Power, mac: Some(mac), what, detail: &detail, failure },
                unix_ms(),
            )
        }));
    }

    /// Also reaches a node that is stuck in its init, or that the limit on boot loops holds. A node
    /// that is down already can be powered off, and recovery then leaves it alone.
    pub async fn shut_down(&self, mac: Mac, how: Shutdown) -> Result<()> {
        let connected = self.links.connected(mac);
        let order = self.store.run(move |database| {
            let boot = boots::current(database, mac, connected)?.context("it has never booted")?;
            let is_stuck = boot.problem.is_some() && boot.stage < Some(Stage::Plugins);
            match (connected, how) {
                (None, Shutdown::Reboot) if !is_stuck => {
                    bail!("it is not connected; wake it, or cycle its outlet")
                }
                (None, Shutdown::PowerOff) if is_stuck => {
                    bail!("it is stuck in its boot, and takes no order but to reboot")
                }
                _ => {}
            }
            nodes::forgive(database, mac)?;
            boots::set_ending(database, boot.number, Some(Ending { how, at_ms: unix_ms() }))
        });
        order.await?;
        self.links.shut_down(mac, how);
        match how {
            Shutdown::Reboot => self.tell_of_power(mac, "reboot", Ok("told it to reboot")),
            Shutdown::PowerOff => self.tell_of_power(mac, "poweroff", Ok("told it to power off")),
        }
        Ok(())
    }

    pub fn has_outlet(&self, mac: Mac) -> bool {
        switches::outlet_of(&self.config(), mac).is_ok()
    }

    /// Takes back an order to power off.
    pub async fn switch(&self, mac: Mac, switch: Switch) -> Result<()> {
        if switch == Switch::Cycle {
            switches::outlet_of(&self.config(), mac)?;
        }
        let clear = self.store.run(move |database| match boots::latest(database, mac)? {
            Some(boot) if boot.ending.is_some_and(|ending| ending.how == Shutdown::PowerOff) => {
                boots::set_ending(database, boot.number, None)
            }
            _ => Ok(()),
        });
        clear.await?;
        self.power.push(mac, switch, false);
        Ok(())
    }
}
