//! The task that carries out queued orders to switch nodes on, at each subnet's pace.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::sync::Semaphore;

use super::Power;
use super::queue::{PowerOrder, Requester};
use super::recovery::is_missing;
use crate::clock::Now;
use crate::control::task::Task;
use crate::status::cache::StatusCache;

const HOOKS_AT_ONCE: usize = 64;
const PERIOD: Duration = Duration::from_millis(50);

pub struct PowerSwitching {
    power: Arc<Power>,
    status: Arc<StatusCache>,
    slots: Arc<Semaphore>,
}

impl PowerSwitching {
    pub fn new(power: Arc<Power>, status: Arc<StatusCache>) -> Self {
        Self { power, status, slots: Arc::new(Semaphore::new(HOOKS_AT_ONCE)) }
    }
}

impl Task for PowerSwitching {
    const PURPOSE: &str = "switch nodes on";

    async fn tick(&mut self, now: Now) -> Result<Duration> {
        let stagger = Duration::from_millis(self.power.config.get().power.stagger_ms.0.into());
        // A node that has come back while its order waited needs no recovery.
        let is_wanted = |order: &PowerOrder| {
            order.requester == Requester::Operator
                || self.status.get(order.mac).is_some_and(|node| is_missing(&node))
        };
        while let Ok(slot) = self.slots.clone().try_acquire_owned() {
            let next = self.power.queue.lock().pop(stagger, now.instant, is_wanted);
            let Some(order) = next else { break };
            let power = self.power.clone();
            tokio::spawn(async move {
                let _slot = slot;
                power.carry_out(order).await;
            });
        }
        Ok(PERIOD)
    }
}
