//! A stand-in's agent: the real protocol and the real worker, with pretend cards and no guest.

use std::ops::ControlFlow;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::{PATIENCE, Site, eventually, program};
use futures_util::StreamExt;
use rigboot_delivery::client::Endpoint;
use rigboot_delivery::link;
use rigboot_formats::Name;
use rigboot_formats::kernel_args::HeadArgs;
use rigboot_formats::pci::PciDevice;
use rigboot_formats::wire::{
    self, Credentials, Event, FromAgent, Inventory, Outcome, Registration, Report, Stage, ToAgent,
    Welcome,
};
use rigboot_lab::Process;
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixListener;
use tokio::sync::mpsc;

use crate::stand_in::{StandIn, begin_boot, play, tls};

/// Rounds of some milliseconds, for every card that these tests pretend.
pub const QUICK_PROOFS: &str =
    "[proof.gpu.'10de:2335']\ntops = 0.001\n[proof.gpu.'10de:2684']\ntops = 0.001";

/// NVIDIA cards with these device IDs.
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

pub async fn register(node: &StandIn, boot: &HeadArgs, inventory: Inventory) -> Endpoint {
    let registration = Registration { boot: boot.boot, mac: node.mac, inventory };
    let welcome: Welcome = tls(boot, None).post(wire::REGISTER_PATH, &registration).await.unwrap();
    tls(boot, Some(welcome.token))
}

pub struct Agent {
    head: Endpoint,
    listener: UnixListener,
    _worker: Process,
}

/// Why a link ended.
#[derive(PartialEq)]
pub enum End {
    Lost,
    Ordered,
    /// The test has dropped its end of `says`.
    SwitchedOff,
}

impl Agent {
    /// The JSON file `faults` has each card's.
    pub fn start(head: Endpoint, boot: &HeadArgs, faults: &std::path::Path) -> Self {
        let socket = faults.with_file_name(format!("{}.sock", &boot.boot.to_string()[..8]));
        let listener = UnixListener::bind(&socket).unwrap();
        let mut worker = Command::new(program("faulty-worker"));
        worker.env("FAULTS", faults).args(["worker", "--socket"]).arg(&socket);
        Self {
            head,
            listener,
            _worker: Process::start(&mut worker, &socket.with_extension("log")).unwrap(),
        }
    }

    /// `obey` gets all orders but the worker's, and may answer one or end the link.
    pub async fn link(
        &self,
        says: &mut mpsc::UnboundedReceiver<FromAgent>,
        mut obey: impl FnMut(ToAgent) -> ControlFlow<(), Option<FromAgent>>,
    ) -> End {
        let Ok(mut head) = link::connect(&self.head).await else {
            return if says.is_closed() { End::SwitchedOff } else { End::Lost };
        };
        let (from_worker, mut to_worker) = self.listener.accept().await.unwrap().0.into_split();
        let mut lines = BufReader::new(from_worker).lines();
        let name: Name = lines.next_line().await.unwrap().unwrap().parse().unwrap();
        let mut next = Some(FromAgent::Report(Report {
            events: vec![Event::new(Stage::Ready, Outcome::Reached, "")],
        }));
        loop {
            if let Some(message) = next.take() {
                let _ = link::send(&mut head, &message).await;
            }
            tokio::select! {
                line = lines.next_line() => next = Some(FromAgent::Worker { worker: name.clone(), line: line.unwrap().unwrap() }),
                said = says.recv() => match said {
                    Some(message) => next = Some(message),
                    None => return End::SwitchedOff,
                },
                message = head.next() => {
                    let Some(Ok(message)) = message else { return End::Lost };
                    match serde_json::from_slice(&message.into_data()) {
                        Ok(ToAgent::Worker { line, .. }) => to_worker.write_all(format!("{line}\n").as_bytes()).await.unwrap(),
                        Ok(order) => match obey(order) {
                            ControlFlow::Continue(answer) => next = answer,
                            ControlFlow::Break(()) => return End::Ordered,
                        },
                        Err(_) => {}
                    }
                }
            }
        }
    }
}

/// What a release does to a [`Rig`], by the name of a plugin in it.
const NEVER_BOOTS: &str = "never-boots";
const CRASH_LOOPS: &str = "crash-loops";
const CARD_FAULTS: [(&str, &str); 2] =
    [("computes-wrongly", "FlipsOneBit"), ("dawdles", "Dawdles")];

/// A stand-in that boots, proves itself, reboots when told to and finds a restarted head, until it
/// is dropped.
pub struct Rig {
    pub mac: rigboot_formats::Mac,
    pub says: mpsc::UnboundedSender<FromAgent>,
    /// What each of its boots and applies fetched.
    pub settings: Arc<Mutex<Vec<Value>>>,
    /// Of its last boot.
    pub credentials: Arc<Mutex<Option<Credentials>>>,
    pub node: Arc<StandIn>,
}

impl Rig {
    pub fn switch_on(site: &Site, number: u8, inventory: Inventory) -> Self {
        let (node, faults) = (
            Arc::new(StandIn::join(site, number, &[])),
            site.data.path(format!("faults-{number}.json")),
        );
        let ((says, mut said), settings) =
            (mpsc::unbounded_channel(), Arc::<Mutex<Vec<Value>>>::default());
        let credentials = Arc::<Mutex<_>>::default();
        let rig = Self {
            mac: node.mac,
            says,
            settings: settings.clone(),
            credentials: credentials.clone(),
            node: node.clone(),
        };
        std::thread::spawn(move || {
            let mut is_on = true;
            while is_on {
                let boot = begin_boot(&node);
                let release = node.curl(&[], &wire::release_path(boot.release));
                let fault = CARD_FAULTS
                    .iter()
                    .find(|(plugin, _)| release.contains(plugin))
                    .map_or("None", |(_, fault)| fault);
                std::fs::write(&faults, format!(r#"{{"0000:01:00.0": "{fault}", "cpu": "Naps"}}"#))
                    .unwrap();
                play(&node, async {
                    let head = register(&node, &boot, inventory.clone()).await;
                    if let Endpoint::Pinned { address, pin, token: Some(token) } = head {
                        *credentials.lock().unwrap() =
                            Some(Credentials { head: address, tls_pin: pin, token });
                    }
                    let at_root =
                        Report { events: vec![Event::new(Stage::Root, Outcome::Reached, "")] };
                    if release.contains(NEVER_BOOTS) {
                        return drop(
                            head.post::<Value>(wire::REPORT_PATH, &at_root).await.unwrap(),
                        );
                    }
                    let fetched = head.get(wire::SETTINGS_PATH).await.unwrap();
                    settings.lock().unwrap().push(fetched);
                    is_on = run(Agent::start(head, &boot, &faults), &release, &mut said, &settings)
                        .await;
                });
            }
        });
        rig
    }

    #[track_caller]
    pub fn wait_for(&self, site: &Site, wanted: impl Fn(&Value) -> bool) -> Value {
        let found = eventually(PATIENCE / 2, || Some(site.node(self.mac)).filter(&wanted));
        let Some(node) = found else { panic!("{:#}", site.node(self.mac)) };
        node
    }

    #[track_caller]
    pub fn wait_for_state(&self, site: &Site, state: &str) -> Value {
        self.wait_for(site, |node| node["state"] == state)
    }
}

/// Returns whether it boots again.
async fn run(
    agent: Agent,
    release: &str,
    said: &mut mpsc::UnboundedReceiver<FromAgent>,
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
                // A new thread stays in this one's network.
                let head = agent.head.clone();
                let fetch = std::thread::spawn(move || {
                    crate::runtime().block_on(head.get(wire::SETTINGS_PATH)).unwrap()
                });
                settings.lock().unwrap().push(fetch.join().unwrap());
                ControlFlow::Continue(Some(FromAgent::Applied { error: None }))
            }
            _ => ControlFlow::Continue(None),
        };
        match agent.link(said, obey).await {
            End::Lost => tokio::time::sleep(Duration::from_millis(500)).await,
            end => return end == End::Ordered && reboots,
        }
    }
}
