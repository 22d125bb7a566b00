//! A simulated node's agent. It speaks the real protocol, and runs the real worker on simulated GPUs.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use parking_lot::Mutex;
use rigboot_delivery::client::Endpoint;
use rigboot_delivery::link;
use rigboot_formats::image::SHOWS_IDENTITY;
use rigboot_formats::kernel_args::HeadArgs;
use rigboot_formats::pci::PciDevice;
use rigboot_formats::wire::{
    self, BootEvent, BootReport, Credentials, FromAgent, Inventory, Stage, StageOutcome, ToAgent,
};
use rigboot_formats::{Hash, Name};
use rigboot_lab::{Process, killed_with_this_thread};
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixListener;
use tokio::sync::mpsc;

use crate::node::{SimulatedNode, tls};
use crate::simulated_monitor::SimulatedMonitor;
use crate::{Site, TIMEOUT, eventually, program};

/// These settings make a round take some milliseconds on the GPU models that the tests simulate.
pub const QUICK_PROOFS: &str =
    "[proof.gpu.'10de:fff1']\ntops = 0.001\n[proof.gpu.'10de:fff2']\ntops = 0.001";

/// Returns an inventory of NVIDIA cards with these device IDs.
pub fn with_cards(models: &[u16]) -> Inventory {
    let card = |(bus, &device)| PciDevice {
        address: format!("0000:0{bus}:00.0"),
        vendor: 0x10de,
        device,
        class: 0x0302,
        driver: Some("nvidia".into()),
        fault: None,
    };
    Inventory { pci: (1..).zip(models).map(card).collect(), ..Inventory::default() }
}

const RECONNECT_PAUSE: Duration = Duration::from_millis(500);

pub struct Agent {
    head: Endpoint,
    listener: UnixListener,
    faults: std::path::PathBuf,
    monitor: Option<SimulatedMonitor>,
    _worker: Process,
}

/// Says why a link to the head ended.
#[derive(PartialEq)]
pub enum LinkEnd {
    Lost,
    Ordered,
    /// The node has hung, and its watchdog resets it.
    Reset,
    /// The test has dropped its end of `to_head`.
    SwitchedOff,
}

impl Agent {
    /// The JSON file `faults` gives each GPU's fault.
    pub fn start(
        head: Endpoint,
        boot: &HeadArgs,
        faults: &std::path::Path,
        monitor: Option<SimulatedMonitor>,
    ) -> Self {
        let socket = faults.with_file_name(format!("{}.sock", &boot.boot.to_string()[..8]));
        let listener = UnixListener::bind(&socket).unwrap();
        let mut worker = killed_with_this_thread(program("faulty-worker"));
        worker.env("FAULTS", faults).args(["worker", "--socket"]).arg(&socket);
        worker.args(monitor.as_ref().map(|_| "--with-monitor"));
        Self {
            head,
            listener,
            faults: faults.into(),
            monitor,
            _worker: Process::start(&mut worker, &socket.with_extension("log")).unwrap(),
        }
    }

    /// Connects to the head, and relays messages until the link ends. `obey` gets every order that
    /// is not for the worker, and may answer the order or end the link.
    pub async fn link(
        &self,
        to_head: &mut mpsc::UnboundedReceiver<FromAgent>,
        mut obey: impl FnMut(ToAgent) -> ControlFlow<(), Option<FromAgent>>,
    ) -> LinkEnd {
        let Ok(mut head) = link::connect(&self.head).await else {
            return if to_head.is_closed() { LinkEnd::SwitchedOff } else { LinkEnd::Lost };
        };
        let (from_worker, mut to_worker) = self.listener.accept().await.unwrap().0.into_split();
        let mut lines = BufReader::new(from_worker).lines();
        let name: Name = lines.next_line().await.unwrap().unwrap().parse().unwrap();
        if let Some(monitor) = &self.monitor {
            let _ = link::send(&mut head, &monitor.connect()).await;
        }
        let mut next = Some(FromAgent::Report(BootReport {
            events: vec![BootEvent::new(Stage::Ready, StageOutcome::Reached, "")],
            is_progressing: false,
        }));
        loop {
            if let Some(message) = next.take() {
                let _ = link::send(&mut head, &message).await;
            }
            tokio::select! {
                line = lines.next_line() => next = Some(FromAgent::Worker { worker: name.clone(), line: line.unwrap().unwrap() }),
                outgoing = to_head.recv() => match outgoing {
                    Some(message) => next = Some(message),
                    None => return LinkEnd::SwitchedOff,
                },
                message = head.next() => {
                    let Some(Ok(message)) = message else { return LinkEnd::Lost };
                    match serde_json::from_slice(&message.into_data()) {
                        Ok(ToAgent::Worker { worker, line }) if worker != name => match self.monitor.as_ref().unwrap().obey(&line) {
                            Some(report) => next = Some(report),
                            None => return LinkEnd::Reset,
                        },
                        Ok(ToAgent::Worker { line, .. }) => {
                            self.monitor.iter().for_each(|monitor| monitor.write_gpu_faults(&self.faults));
                            to_worker.write_all(format!("{line}\n").as_bytes()).await.unwrap();
                        }
                        Ok(order) => match obey(order) {
                            ControlFlow::Continue(answer) => next = answer,
                            ControlFlow::Break(()) => return LinkEnd::Ordered,
                        },
                        Err(_) => {}
                    }
                }
            }
        }
    }
}

// A [`Rig`] misbehaves when its release has a plugin with one of these names.
const NEVER_BOOTS: &str = "never-boots";
const CRASH_LOOPS: &str = "crash-loops";
const CARD_FAULTS: [(&str, &str); 2] =
    [("computes-wrongly", "FlipsOneBit"), ("slows-the-gpu", "Slow")];

/// A simulated node that runs by itself until it is dropped. It boots, proves its hardware, reboots
/// when told to, and connects again to a restarted head.
pub struct Rig {
    pub mac: rigboot_formats::Mac,
    /// Messages sent here reach the head as the agent's own.
    pub to_head: mpsc::UnboundedSender<FromAgent>,
    /// Each boot and each `node apply` adds the settings that it fetched.
    pub settings: Arc<Mutex<Vec<Value>>>,
    /// These are the credentials of the latest boot.
    pub credentials: Arc<Mutex<Option<Credentials>>>,
    pub node: Arc<SimulatedNode>,
}

impl Rig {
    pub fn switch_on(site: &Site, number: u8, inventory: Inventory) -> Self {
        Self::with_monitor(site, number, inventory, None)
    }

    pub fn with_monitor(
        site: &Site,
        number: u8,
        inventory: Inventory,
        monitor: Option<SimulatedMonitor>,
    ) -> Self {
        let node = Arc::new(SimulatedNode::join(site, number, &[]));
        let faults = site.data.path(format!("faults-{number}.json"));
        let (to_head, mut outgoing) = mpsc::unbounded_channel();
        let settings = Arc::<Mutex<Vec<Value>>>::default();
        let credentials = Arc::<Mutex<_>>::default();
        let rig = Self {
            mac: node.mac,
            to_head,
            settings: settings.clone(),
            credentials: credentials.clone(),
            node: node.clone(),
        };
        std::thread::spawn(move || {
            let mut is_on = true;
            while is_on {
                monitor.iter().for_each(SimulatedMonitor::reboot);
                let boot = node.begin_boot();
                let release = node.curl(&[], &wire::release_path(boot.release));
                let fault = CARD_FAULTS
                    .iter()
                    .find(|(plugin, _)| release.contains(plugin))
                    .map_or("None", |(_, fault)| fault);
                std::fs::write(
                    &faults,
                    format!(r#"{{"0000:01:00.0": "{fault}", "cpu": "TakesASecond"}}"#),
                )
                .unwrap();
                node.block_on(async {
                    // The rig shows a serial number if the init of its release would.
                    let evidence = release.contains(SHOWS_IDENTITY).then(|| wire::Evidence {
                        board_serials: vec![Hash::of(&node.mac.0).short()],
                        ..Default::default()
                    });
                    let reply = node.register_showing(&boot, inventory.clone(), evidence).await;
                    let head = tls(&boot, Some(reply.unwrap().token));
                    if let Endpoint::Pinned { address, pin, token: Some(token) } = head {
                        *credentials.lock() = Some(Credentials {
                            head: address,
                            tls_pin: pin,
                            signing_key: boot.signing_key,
                            token,
                        });
                    }
                    let at_root = BootReport {
                        events: vec![BootEvent::new(Stage::Root, StageOutcome::Reached, "")],
                        is_progressing: false,
                    };
                    if release.contains(NEVER_BOOTS) {
                        head.post::<Value>(wire::REPORT_PATH, &at_root).await.unwrap();
                        return;
                    }
                    let fetched = head.get(wire::SETTINGS_PATH).await.unwrap();
                    settings.lock().push(fetched);
                    is_on = run(
                        Agent::start(head, &boot, &faults, monitor.clone()),
                        &release,
                        &mut outgoing,
                        &settings,
                    )
                    .await;
                });
            }
        });
        rig
    }

    /// Returns a rig with one GPU and a failed unit. What it reports about itself would break a
    /// terminal, a spreadsheet or a metrics parser that got it unescaped.
    pub fn degraded_with_awkward_texts(site: &Site) -> Self {
        let inventory = Inventory { cpu: "=cmd|x;@y\x1b[2J".into(), ..with_cards(&[0xfff1]) };
        let rig = Self::switch_on(site, 1, inventory);
        rig.wait_for_state(site, "up");
        let reading = |device: &str| wire::Reading {
            device: device.into(),
            celsius: Some(91.0),
            watts: Some(150.0),
        };
        let readings = vec![reading("0000:01:00.0"), reading("\"\\\n} 1")];
        rig.to_head.send(FromAgent::Readings { readings }).unwrap();
        let unit = wire::Unit {
            name: "\"\\\x1b[2J".into(),
            state: "failed".into(),
            restarts: 5,
            crash_looping: true,
        };
        rig.to_head.send(FromAgent::Units { units: vec![unit] }).unwrap();
        rig.wait_for_state(site, "degraded");
        rig
    }

    #[track_caller]
    pub fn wait_for(&self, site: &Site, wanted: impl Fn(&Value) -> bool) -> Value {
        let found = eventually(TIMEOUT / 2, || Some(site.node(self.mac)).filter(&wanted));
        let Some(node) = found else { panic!("{:#}", site.node(self.mac)) };
        node
    }

    #[track_caller]
    pub fn wait_for_state(&self, site: &Site, state: &str) -> Value {
        self.wait_for(site, |node| node["state"] == state)
    }
}

/// Runs the agent for one boot, and returns whether the node boots again.
async fn run(
    agent: Agent,
    release: &str,
    outgoing: &mut mpsc::UnboundedReceiver<FromAgent>,
    settings: &Mutex<Vec<Value>>,
) -> bool {
    let mut reboots = false;
    loop {
        let obey = |order| match order {
            ToAgent::Reboot | ToAgent::PowerOff => {
                reboots = matches!(order, ToAgent::Reboot);
                ControlFlow::Break(())
            }
            ToAgent::StartWork => {
                let crash_looping = release.contains(CRASH_LOOPS);
                let unit = wire::Unit {
                    name: "miner.service".into(),
                    state: "running".into(),
                    restarts: 3 * u32::from(crash_looping),
                    crash_looping,
                };
                ControlFlow::Continue(Some(FromAgent::Units { units: vec![unit] }))
            }
            ToAgent::Apply { .. } => {
                // A new thread stays in this thread's network namespace.
                let head = agent.head.clone();
                let fetch = std::thread::spawn(move || {
                    crate::runtime().block_on(head.get(wire::SETTINGS_PATH)).unwrap()
                });
                settings.lock().push(fetch.join().unwrap());
                ControlFlow::Continue(Some(FromAgent::Applied { error: None }))
            }
            _ => ControlFlow::Continue(None),
        };
        match agent.link(outgoing, obey).await {
            LinkEnd::Lost => tokio::time::sleep(RECONNECT_PAUSE).await,
            LinkEnd::Reset => return true,
            end => return end == LinkEnd::Ordered && reboots,
        }
    }
}
