//! The operator's orders to reboot, power off or cycle a node. Each drains the node first, and is
//! carried out once Slurm runs no job there.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use futures_util::future::join_all;
use parking_lot::Mutex;
use rigboot_api::{PowerAction, WaitingOrder};
use rigboot_formats::Mac;

use super::{Power, PowerOn, check_shutdown, is_stuck, methods};
use crate::clock::Now;
use crate::control::task::{Task, USUAL_PERIOD};
use crate::model::boot::{Shutdown, ShutdownOrder};
use crate::model::power_order::StoredOrder;
use crate::model::start::HeadStart;
use crate::state::drains::{Awaited, DrainCause, DrainRequest, Drains};
use crate::store::{boots, power_orders};

#[derive(Clone, Copy)]
enum Progress {
    /// The words follow "it waits for".
    WaitsFor(&'static str),
    /// The order went out at this time. The node stays drained while it goes down, so that Slurm
    /// starts no job in its last seconds.
    Sent(u64),
}

#[derive(Clone, Copy)]
struct Entry {
    order: StoredOrder,
    progress: Progress,
}

impl Entry {
    fn waits_for(&self) -> Option<&'static str> {
        match self.progress {
            Progress::WaitsFor(what) => Some(what),
            Progress::Sent(_) => None,
        }
    }
}

type Entries = HashMap<Mac, Entry>;

fn shutdown_for(action: PowerAction) -> Option<Shutdown> {
    match action {
        PowerAction::Reboot => Some(Shutdown::Reboot),
        PowerAction::PowerOff => Some(Shutdown::PowerOff),
        PowerAction::Cycle => None,
    }
}

fn noun(action: PowerAction) -> &'static str {
    match action {
        PowerAction::Reboot => "reboot",
        PowerAction::PowerOff => "power-off",
        PowerAction::Cycle => "power cycle",
    }
}

pub struct PowerOrders {
    power: Arc<Power>,
    drains: Arc<Drains>,
    head_start: HeadStart,
    entries: Mutex<Entries>,
}

impl PowerOrders {
    /// Takes up the orders that were waiting when the head stopped, and drains their nodes again.
    pub async fn load(
        power: Arc<Power>,
        drains: Arc<Drains>,
        head_start: HeadStart,
    ) -> Result<Self> {
        let stored = power.store.run(power_orders::all).await?;
        let orders = Self { power, drains, head_start, entries: Mutex::default() };
        for (mac, order) in stored {
            let what = orders.drain(mac, &order, head_start.at_ms()).unwrap_or("the head to start");
            orders.entries.lock().insert(mac, Entry { order, progress: Progress::WaitsFor(what) });
        }
        Ok(orders)
    }

    /// Replaces the node's waiting order. Returns what the new order waits for, or `None` if it has
    /// been carried out. With `at_once` it waits for nothing.
    pub async fn give(
        &self,
        mac: Mac,
        action: PowerAction,
        at_once: bool,
        now_ms: u64,
    ) -> Result<Option<&'static str>> {
        let connected = self.power.links.connected(mac);
        let boot = self.power.store.run(move |database| boots::current(database, mac, connected));
        let boot = boot.await?;
        match shutdown_for(action) {
            Some(how) => check_shutdown(boot.as_ref(), connected.is_some(), how).map(drop)?,
            None => methods::outlet_of(&self.power.config.get(), mac).map(drop)?,
        }
        let order = StoredOrder {
            action,
            ordered_ms: now_ms,
            boot: boot.as_ref().map_or(0, |boot| boot.number),
            boot_started_ms: boot.as_ref().map_or(0, |boot| boot.started_ms),
        };
        // An order to reboot reaches only the stuck boot itself, in which no job can run.
        let has_no_jobs = boot.is_none_or(|boot| {
            action == PowerAction::Reboot && connected.is_none() && is_stuck(&boot)
        });
        let waits_for = self.drain(mac, &order, now_ms).filter(|_| !at_once && !has_no_jobs);
        let progress = waits_for.map_or(Progress::Sent(now_ms), Progress::WaitsFor);
        let saved = {
            let mut entries = self.entries.lock();
            if entries.get(&mac).is_some_and(|earlier| earlier.order.action != action) {
                self.remove(&mut entries, mac);
            }
            entries.insert(mac, Entry { order, progress });
            self.save(&entries, mac)
        };
        if let Err(error) = saved.await {
            self.remove(&mut self.entries.lock(), mac);
            // Cycling needs no database, and must work on a full disk too.
            if waits_for.is_some() {
                return Err(error);
            }
        }
        match waits_for {
            Some(what) => {
                let detail = format!("its {} waits for {what}", noun(action));
                self.power.log(mac, "wait", Ok(&detail));
            }
            None => self.carry_out(mac, action, now_ms).await?,
        }
        Ok(waits_for)
    }

    /// Calls off the node's waiting order, or a power cycle that is still in its subnet's queue.
    pub async fn cancel(&self, mac: Mac) -> Result<()> {
        let (action, saved) = {
            let mut entries = self.entries.lock();
            let waiting = entries.get(&mac).filter(|entry| entry.waits_for().is_some());
            let was_queued = self.power.queue.lock().remove(mac, PowerOn::Cycle);
            ensure!(waiting.is_some() || was_queued, "no order is waiting for it");
            let action = waiting.map_or(PowerAction::Cycle, |entry| entry.order.action);
            self.remove(&mut entries, mac);
            (action, self.save(&entries, mac))
        };
        saved.await?;
        self.power.log(mac, "cancel", Ok(&format!("its {} is called off", noun(action))));
        Ok(())
    }

    /// Returns the waiting orders, sorted by the nodes' names.
    pub fn list(&self) -> Vec<WaitingOrder> {
        let config = self.power.config.get();
        let mut orders = Vec::from_iter(self.entries.lock().iter().filter_map(|(&mac, entry)| {
            let is_queued = self.power.is_queued_for_cycling(mac);
            let turn = is_queued.then_some("its turn in its subnet's queue");
            Some(WaitingOrder {
                name: config.nodes.name_of(mac),
                mac,
                action: entry.order.action,
                ordered_ms: entry.order.ordered_ms,
                waits_for: entry.waits_for().or(turn)?.into(),
            })
        }));
        orders.sort_by(|a, b| a.name.cmp(&b.name));
        orders
    }

    /// Keeps the node drained, and returns what the order still waits for.
    fn drain(&self, mac: Mac, order: &StoredOrder, now_ms: u64) -> Option<&'static str> {
        let request =
            DrainRequest { mac, cause: DrainCause::Order(order.action), even_if_busy: true };
        match self.drains.awaited(request, &self.power.config.name_of(mac), now_ms)? {
            Awaited::Jobs => Some("its Slurm jobs to end"),
            Awaited::Confirmation => Some("Slurm to confirm that it is idle"),
            // Jobs go on without their controller, so only a reboot shows that they have ended.
            Awaited::Report { last_ms } => (order.boot_started_ms < last_ms)
                .then_some("Slurm to answer, which last saw jobs on it"),
        }
    }

    fn remove(&self, entries: &mut Entries, mac: Mac) {
        if let Some(entry) = entries.remove(&mac) {
            self.drains.end(mac, DrainCause::Order(entry.order.action));
        }
    }

    /// Queues a write of the node's entry. The caller holds the lock, so that the disk sees the
    /// changes in the same order as the memory.
    fn save(&self, entries: &Entries, mac: Mac) -> impl Future<Output = Result<()>> + use<> {
        let waiting = entries.get(&mac).filter(|entry| entry.waits_for().is_some());
        let order = waiting.map(|entry| entry.order);
        self.power.store.run(move |database| power_orders::set(database, mac, order))
    }

    async fn carry_out(&self, mac: Mac, action: PowerAction, now_ms: u64) -> Result<()> {
        let result = match shutdown_for(action) {
            Some(how) => self.power.shut_down(mac, how, now_ms).await,
            None => self.power.power_on(mac, PowerOn::Cycle),
        };
        let mut entries = self.entries.lock();
        if result.is_err() && entries.get(&mac).is_some_and(|entry| entry.waits_for().is_none()) {
            self.remove(&mut entries, mac);
        }
        result
    }

    /// Moves every order on, and returns the nodes whose orders are due and those whose orders have
    /// become needless.
    fn advance(&self, now_ms: u64) -> [Vec<(Mac, PowerAction)>; 2] {
        let mut due = Vec::new();
        let mut needless = Vec::new();
        let mut entries = self.entries.lock();
        let mut ended = Vec::new();
        for (&mac, Entry { order, progress }) in entries.iter_mut() {
            let connected = self.power.links.connected(mac);
            let has_rebooted = connected.is_some_and(|boot| boot != order.boot);
            let awaited = self.drain(mac, order, now_ms);
            match *progress {
                Progress::Sent(_) if self.power.is_queued_for_cycling(mac) => {
                    *progress = Progress::Sent(now_ms);
                }
                Progress::Sent(at_ms) => {
                    let sent = ShutdownOrder { how: Shutdown::Reboot, at_ms };
                    ended.extend((has_rebooted || !sent.is_in_force(now_ms)).then_some(mac));
                }
                Progress::WaitsFor(_) if has_rebooted && order.action != PowerAction::PowerOff => {
                    needless.push((mac, order.action));
                    ended.push(mac);
                }
                Progress::WaitsFor(_) => {
                    let may_reconnect =
                        connected.is_none() && self.head_start.nodes_are_reconnecting(now_ms);
                    let awaited = awaited.or(may_reconnect.then_some("its agent to reconnect"));
                    order.boot = connected.unwrap_or(order.boot);
                    *progress = awaited.map_or(Progress::Sent(now_ms), Progress::WaitsFor);
                    due.extend(awaited.is_none().then_some((mac, order.action)));
                }
            }
        }
        ended.into_iter().for_each(|mac| self.remove(&mut entries, mac));
        [due, needless]
    }
}

/// The task that carries out waiting orders.
pub struct PowerOrderTask(pub Arc<PowerOrders>);

impl Task for PowerOrderTask {
    const PURPOSE: &str = "carry out the orders that wait for Slurm jobs";

    async fn tick(&mut self, now: Now) -> Result<Duration> {
        let orders = &*self.0;
        let [due, needless] = orders.advance(now.unix_ms);
        for &(mac, action) in &needless {
            let detail = format!("its {} is dropped, since it has booted again", noun(action));
            orders.power.log(mac, "cancel", Ok(&detail));
        }
        let carry_out = async |mac, action: PowerAction| {
            if let Err(error) = orders.carry_out(mac, action, now.unix_ms).await {
                let detail = format!("its {} has failed: {error:#}", noun(action));
                orders.power.log(mac, action.name(), Err(&detail));
            }
        };
        join_all(Vec::from_iter(due.iter().map(|&(mac, action)| carry_out(mac, action)))).await;
        // An order leaves the disk last, so that a head which stops here gives it again.
        let saves = {
            let entries = orders.entries.lock();
            Vec::from_iter(due.iter().chain(&needless).map(|&(mac, _)| orders.save(&entries, mac)))
        };
        join_all(saves).await.into_iter().collect::<Result<()>>()?;
        Ok(USUAL_PERIOD)
    }
}
