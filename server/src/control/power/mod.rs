//! Reboots nodes, powers them off, wakes them, and cycles their outlets.

mod methods;
pub mod orders;
mod post_times;
mod queue;
pub mod recovery;
mod segments;
pub mod switching;

use std::collections::HashMap;
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use parking_lot::Mutex;
use post_times::PostTimes;
pub use queue::PowerOn;
use queue::{PowerOrder, PowerQueue, Requester};
use rigboot_api::EventKind;
use rigboot_formats::Mac;
use rigboot_formats::text::printable;
use rigboot_formats::wire::{MAX_DETAIL_CHARS, Stage};
use segments::{HeardSegments, Segment};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::clock::{is_recent, unix_ms};
use crate::config::{Config, Network};
use crate::model::boot::{Boot, Shutdown, ShutdownOrder};
use crate::model::event::NewEvent;
use crate::state::event_log::EventLog;
use crate::state::links::Links;
use crate::state::live_config::LiveConfig;
use crate::state::logs::NodeLogs;
use crate::state::nodes::Registry;
use crate::status::cache::StatusCache;
use crate::status::cached_node::CachedNode;
use crate::store::{Store, boots, nodes, power_orders};
use crate::throttle::FleetThrottle;

const SSH_PORT: u16 = 22;
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
const POST_TIMES_LAST_MS: u64 = 10 * 60_000;
/// Reading in small batches keeps a lease from waiting long behind one job of the database's.
const NODES_PER_READ: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RecoveryStep {
    Wake,
    /// A node without an outlet is woken instead.
    Cycle,
    /// The outlet is due, but no node of its network segment is online.
    HoldBack,
    GiveUp,
}

/// Says whether the boot has failed before its agent could start.
fn is_stuck(boot: &Boot) -> bool {
    boot.problem.is_some() && boot.stage < Some(Stage::Plugins)
}

/// Returns the boot if it can take the order.
fn check_shutdown(boot: Option<&Boot>, online: bool, how: Shutdown) -> Result<&Boot> {
    let boot = boot.context("it has never booted")?;
    match how {
        Shutdown::Reboot if !online && !is_stuck(boot) => {
            bail!("it is not connected; wake it, or cycle its outlet")
        }
        Shutdown::PowerOff if !online && is_stuck(boot) => {
            bail!("it is stuck in its boot, and takes no order but to reboot")
        }
        _ => Ok(boot),
    }
}

pub struct Power {
    config: Arc<LiveConfig>,
    store: Store,
    registry: Arc<Registry>,
    links: Arc<Links>,
    logs: Arc<NodeLogs>,
    events: Arc<EventLog>,
    /// Orders that switch a machine on wait here, so that the inrush current trips no fuse.
    queue: Mutex<PowerQueue>,
    /// The head last woke or cycled each node at this time.
    started_ms: Mutex<HashMap<Mac, u64>>,
    /// These were read at this time.
    post_times: tokio::sync::Mutex<Option<(u64, PostTimes)>>,
    log_throttle: FleetThrottle,
}

impl Power {
    pub fn new(
        config: Arc<LiveConfig>,
        store: Store,
        registry: Arc<Registry>,
        links: Arc<Links>,
        logs: Arc<NodeLogs>,
        events: Arc<EventLog>,
    ) -> Self {
        let queue = Mutex::default();
        Self {
            config,
            store,
            registry,
            links,
            logs,
            events,
            queue,
            started_ms: Mutex::default(),
            post_times: Default::default(),
            log_throttle: Default::default(),
        }
    }

    /// Also reaches a node that is stuck in its init, or held by the limit on boot loops. A node
    /// that is down already can be powered off, and recovery then leaves it alone. The caller has
    /// drained the node.
    pub async fn shut_down(&self, mac: Mac, how: Shutdown, now_ms: u64) -> Result<()> {
        let connected = self.links.connected(mac);
        let store_order = self.store.run(move |database| {
            let boot = boots::current(database, mac, connected)?;
            let boot = check_shutdown(boot.as_ref(), connected.is_some(), how)?;
            nodes::forgive(database, mac)?;
            boots::set_shutdown(database, boot.number, Some(ShutdownOrder { how, at_ms: now_ms }))
        });
        store_order.await?;
        self.links.shut_down(mac, how);
        match how {
            Shutdown::Reboot => self.log(mac, "reboot", Ok("told it to reboot")),
            Shutdown::PowerOff => self.log(mac, "poweroff", Ok("told it to power off")),
        }
        Ok(())
    }

    /// Queues the operator's order. Carrying it out takes back an earlier order to power off.
    pub fn power_on(&self, mac: Mac, method: PowerOn) -> Result<()> {
        if method == PowerOn::Cycle {
            methods::outlet_of(&self.config.get(), mac)?;
        }
        self.enqueue(PowerOrder { mac, method, requester: Requester::Operator });
        Ok(())
    }

    /// Restarts a node that a rollout has lost, whatever `power.recover` says. A node that is
    /// `on_bad_release` has its outlet cycled even if its kernel answers.
    pub fn rescue(self: &Arc<Self>, mac: Mac, on_bad_release: bool) {
        if on_bad_release && self.has_outlet(mac) {
            self.enqueue(PowerOrder { mac, method: PowerOn::Cycle, requester: Requester::Rollout });
        } else {
            tokio::spawn(self.clone().recover(mac, RecoveryStep::Cycle));
        }
    }

    /// Takes one step to recover a missing node.
    async fn recover(self: Arc<Self>, mac: Mac, step: RecoveryStep) {
        // A machine that only ever asked to boot may be anyone's.
        let has_registered = self.store.run(move |database| boots::has_registered(database, mac));
        if !has_registered.await.unwrap_or(false) {
            return;
        }
        let order = |method| PowerOrder { mac, method, requester: Requester::Recovery };
        match step {
            RecoveryStep::GiveUp => {
                self.log(mac, "recover", Err("it has not returned, and the head gives up"))
            }
            RecoveryStep::HoldBack => {
                let segment = self.segment_of(&self.config.get(), mac);
                let detail = format!(
                    "its outlet is left alone, since no node of {segment} is online; \
                     if the switch works, run `rigboot node cycle`"
                );
                self.log(mac, "recover", Err(&detail));
                self.enqueue(order(PowerOn::Wake));
            }
            RecoveryStep::Cycle if self.has_outlet(mac) => {
                if self.kernel_answers(mac).await {
                    let detail = "its outlet is left alone, since it answers on the network";
                    self.log(mac, "recover", Ok(detail));
                } else {
                    self.enqueue(order(PowerOn::Cycle));
                }
            }
            RecoveryStep::Wake | RecoveryStep::Cycle => self.enqueue(order(PowerOn::Wake)),
        }
    }

    /// A kernel that answers, even with a refusal, may be at work although its agent is gone.
    async fn kernel_answers(&self, mac: Mac) -> bool {
        let Some(address) = self.registry.attributes(mac).address else { return false };
        match timeout(PROBE_TIMEOUT, TcpStream::connect((address, SSH_PORT))).await {
            Ok(Ok(_)) => true,
            Ok(Err(error)) => error.kind() == ErrorKind::ConnectionRefused,
            Err(_) => false,
        }
    }

    pub fn has_outlet(&self, mac: Mac) -> bool {
        methods::outlet_of(&self.config.get(), mac).is_ok()
    }

    pub fn is_queued_for_cycling(&self, mac: Mac) -> bool {
        self.queue.lock().has(mac, PowerOn::Cycle)
    }

    /// Returns when the head last woke or cycled the node, or 0 if it never has.
    pub fn last_started_ms(&self, mac: Mac) -> u64 {
        self.started_ms.lock().get(&mac).copied().unwrap_or(0)
    }

    /// Returns how long the node may be silent in its firmware's self-test.
    pub async fn post_wait_ms(
        &self,
        node: &CachedNode,
        status: &StatusCache,
        now_ms: u64,
    ) -> Result<u64> {
        let mut cache = self.post_times.lock().await;
        let fresh =
            cache.take().filter(|(read_ms, _)| is_recent(*read_ms, POST_TIMES_LAST_MS, now_ms));
        let (_, times) = cache.insert(match fresh {
            Some(fresh) => fresh,
            None => (now_ms, self.read_post_times(&status.all()).await?),
        });
        Ok(times.wait_ms(&self.config.get(), node.mac, &node.group))
    }

    async fn read_post_times(&self, nodes: &[Arc<CachedNode>]) -> Result<PostTimes> {
        let mut reboots = Vec::new();
        for batch in nodes.chunks(NODES_PER_READ) {
            let batch = batch.to_vec();
            let read = self.store.run(move |database| {
                let mut found = Vec::new();
                for node in batch {
                    let took_ms = power_orders::shortest_reboot_ms(database, node.mac)?;
                    found.extend(took_ms.map(|took_ms| (node.mac, node.group.clone(), took_ms)));
                }
                Ok(found)
            });
            reboots.extend(read.await?);
        }
        Ok(PostTimes::new(reboots))
    }

    /// Says whether any node of this node's network segment is online.
    pub fn segment_is_heard(&self, mac: Mac, status: &StatusCache) -> bool {
        let mut heard = HeardSegments::default();
        heard.update(self.online_segments(&status.all()), 0);
        heard.since_ms(&self.segment_of(&self.config.get(), mac)).is_some()
    }

    fn online_segments(&self, nodes: &[Arc<CachedNode>]) -> Vec<Segment> {
        let config = self.config.get();
        let online = nodes.iter().filter(|node| node.online);
        online.map(|node| self.segment_of(&config, node.mac)).collect()
    }

    fn segment_of(&self, config: &Config, mac: Mac) -> Segment {
        let listed = config.nodes.get(mac).and_then(|node| node.switch.clone());
        Segment {
            subnet: self.network_of(config, mac).map(|network| network.subnet).unwrap_or_default(),
            switch: listed.or_else(|| self.registry.attributes(mac).relay_switch.clone()),
        }
    }

    fn network_of<'a>(&self, config: &'a Config, mac: Mac) -> Option<&'a Network> {
        let fixed = config.nodes.get(mac).and_then(|node| node.address);
        config.network_of(fixed.or(self.registry.attributes(mac).address)?)
    }

    fn enqueue(&self, order: PowerOrder) {
        let config = self.config.get();
        let network = self.network_of(&config, order.mac).or(config.networks.first());
        self.queue.lock().push(network.map(|network| network.subnet).unwrap_or_default(), order);
    }

    async fn carry_out(&self, PowerOrder { mac, method, .. }: PowerOrder) {
        let config = self.config.get();
        self.started_ms.lock().insert(mac, unix_ms());
        let (what, result) = match method {
            PowerOn::Wake => {
                // A node that has never had an address is woken on every network.
                let own = self.network_of(&config, mac);
                let networks = own.map_or(&config.networks[..], std::slice::from_ref);
                (
                    "wake",
                    methods::wake(networks, &config.nodes.nics_of(mac))
                        .await
                        .map(|()| "sent Wake-on-LAN"),
                )
            }
            PowerOn::Cycle => {
                ("cycle", methods::cycle(&config, mac).await.map(|()| "cycled its outlet"))
            }
        };
        match result {
            Ok(detail) => {
                self.expect_back(mac);
                self.log(mac, what, Ok(detail));
            }
            Err(error) => self.log(mac, what, Err(&format!("cannot {what} it: {error:#}"))),
        }
    }

    /// A node that was meant to be off is now on its way back, so it shows as rebooting.
    fn expect_back(&self, mac: Mac) {
        self.store.submit(move |database| match boots::latest(database, mac)? {
            Some(boot) if boot.shutdown.is_some_and(|order| order.how == Shutdown::PowerOff) => {
                let order = ShutdownOrder { how: Shutdown::Reboot, at_ms: unix_ms() };
                boots::set_shutdown(database, boot.number, Some(order))
            }
            _ => Ok(()),
        });
    }

    /// Writes to the event log, the head's log and the node's log.
    fn log(&self, mac: Mac, what: &str, result: Result<&str, &str>) {
        let (Ok(detail) | Err(detail)) = result;
        let detail = printable(detail, MAX_DETAIL_CHARS);
        if self.log_throttle.admits() {
            tracing::info!("{}: {detail}", self.config.name_of(mac));
        }
        let address = self.registry.attributes(mac).address;
        let boot = address.and_then(|address| self.registry.boot_at(address));
        if let Some(boot) = boot.filter(|boot| boot.mac == mac) {
            self.logs.append(mac, boot.number, "head", &detail);
        }
        let failure = result.is_err();
        let event =
            NewEvent { kind: EventKind::Power, mac: Some(mac), what: what.into(), detail, failure };
        self.events.add(event, unix_ms());
    }
}
