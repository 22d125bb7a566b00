//! Rebooting, powering off, waking, and cycling outlets.

mod queue;
mod recovery;
mod switches;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use queue::{Asker, Order, Queue};
pub use recovery::recover;
use rigboot_formats::Mac;
use rigboot_formats::text::printable;
use rigboot_formats::wire::{MAX_DETAIL_CHARS, Stage, ToAgent};
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

use crate::api::types::EventKind;
use crate::store::feed::{self, News};
use crate::store::{boots, nodes};
use crate::{Head, unix_ms};

/// For stopping the work, the firmware's self-test, and a switch's port to come up.
const SHUTDOWN_MS: u64 = 5 * 60 * 1000;
const HOOKS_AT_ONCE: usize = 64;
const TICK: Duration = Duration::from_millis(50);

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

/// What switches a machine on waits its turn here, so that a container's fuses hold.
#[derive(Default)]
pub struct Switchboard(Mutex<Queue>);

impl Switchboard {
    fn queue(&self) -> MutexGuard<'_, Queue> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub async fn switch_in_turn(head: Arc<Head>) {
    let hooks = Arc::new(Semaphore::new(HOOKS_AT_ONCE));
    let is_wanted = |order: &Order| {
        order.asker == Asker::Operator
            || head.overview.index().get(order.mac).is_some_and(|entry| recovery::is_missing(entry))
    };
    loop {
        let turn = hooks.clone().acquire_owned().await;
        let stagger = Duration::from_millis(head.config().power.stagger_ms.0.into());
        let next = head.power.queue().pop(stagger, Instant::now(), is_wanted);
        let Some(order) = next else {
            tokio::time::sleep(TICK).await;
            continue;
        };
        let head = head.clone();
        tokio::spawn(async move {
            head.carry_out(order).await;
            drop(turn);
        });
    }
}

impl Head {
    fn queue_switch(&self, mac: Mac, switch: Switch, asker: Asker) {
        let config = self.config();
        let network = switches::network_of(self, &config, mac).or(config.networks.first());
        let subnet = network.map(|network| network.subnet).unwrap_or_default();
        self.power.queue().push(subnet, Order { mac, switch, asker });
    }

    async fn carry_out(&self, Order { mac, switch, .. }: Order) {
        let (what, outcome) = match switch {
            Switch::Wake => ("wake", switches::wake(self, mac).await.map(|()| "sent Wake-on-LAN")),
            Switch::Cycle => {
                ("cycle", switches::cycle(self, mac).await.map(|()| "cycled its outlet"))
            }
        };
        if outcome.is_ok() {
            // A node that was meant to be off is now on its way back, which is no failure.
            drop(self.store.run(move |database| match boots::latest(database, mac)? {
                Some(boot)
                    if boot.ending.is_some_and(|ending| ending.how == Shutdown::PowerOff) =>
                {
                    let ending = Ending { how: Shutdown::Reboot, at_ms: unix_ms() };
                    boots::set_ending(database, boot.number, Some(ending))
                }
                _ => Ok(()),
            }));
        }
        self.tell_of_power(
            mac,
            what,
            outcome.map_err(|error| format!("cannot {what} it: {error:#}")),
        );
    }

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
            .and_then(|address| self.roster.boot_at(address))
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
        self.queue_switch(mac, switch, Asker::Operator);
        Ok(())
    }
}
