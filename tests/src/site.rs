//! A head, its network and its guests.

use std::process::Command;

use rigboot_formats::Mac;
use rigboot_formats::command::output_of;
use rigboot_lab::{Machine, MachineSpec, Network, Process};
use serde_json::Value;

use crate::{Data, TIMEOUT, eventually, input, program};

pub const HEAD_ADDRESS: &str = "10.77.0.1";

pub struct Site {
    pub data: Data,
    pub head: Option<Process>,
    pub network: Network,
    starts: u32,
}

impl Site {
    /// `settings` goes on from the head's own `[[network]]` entry. The head is not started.
    pub fn new(data: Data, settings: &str) -> Self {
        let network = Network::new(Some(&format!("{HEAD_ADDRESS}/16"))).unwrap();
        data.authorise_new_key();
        let site = Self { data, head: None, network, starts: 0 };
        site.configure(settings);
        site
    }

    /// Starts a head with the real image and plugins, which become release 1.
    pub fn start(name: &str, settings: &str) -> Self {
        let mut site = Self::new(Data::new(name), settings);
        site.start_head();
        site
    }

    /// Starts a head with the filler image and plugins, which become release 1.
    pub fn start_with_filler(name: &str, settings: &str) -> Self {
        let mut site = Self::new(Data::with_filler(name), settings);
        site.start_head();
        site
    }

    pub fn configure(&self, settings: &str) {
        let network = format!("[[network]]\ninterface = '{}'", Network::BRIDGE);
        self.data.write(
            "config/rigboot.toml",
            format!("boot.kernel_args = 'console=ttyS0'\n{network}\n{settings}"),
        );
    }

    /// Returns a `rigboot` command that runs in the head's network namespace.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.network.command(program("rigboot"));
        command.env("RIGBOOT_DATA", &self.data.0).args(arguments);
        command
    }

    pub fn start_head(&mut self) {
        self.start_head_as(&mut self.command(&["serve"]));
    }

    pub fn start_head_as(&mut self, command: &mut Command) {
        self.starts += 1;
        let log = self.data.path(format!("head-{}.log", self.starts));
        let mut head = Process::start(command.env("RIGBOOT_DATA", &self.data.0), &log).unwrap();
        let answers = || {
            head.require_running().unwrap();
            output_of(&mut self.data.command(&["release", "list"])).ok()
        };
        eventually(TIMEOUT, answers).expect("the head does not answer");
        self.head = Some(head);
    }

    /// Ends the head with SIGKILL, so that it saves nothing on its way out.
    pub fn kill_head(&mut self) {
        self.head = None;
    }

    pub fn head_log(&self) -> String {
        self.head.as_ref().unwrap().log()
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        let head = self.head.as_ref().unwrap();
        let found = eventually(TIMEOUT / 10, || head.log().contains(text).then_some(()));
        assert!(found.is_some(), "the head never said {text:?}; {}", head.tail());
    }

    /// Adds another machine to the network, as a namespace whose `eth0` has this MAC.
    pub fn neighbour(&self, mac: Mac) -> Network {
        let neighbour = Network::new(None).unwrap();
        self.network.plug(&neighbour, "eth0", mac).unwrap();
        neighbour
    }

    /// Adds a neighbour that has the load generator's address.
    pub fn client_host(&self) -> Network {
        let host = self.neighbour(Mac([2, 0, 0, 0, 1, 0]));
        host.run(&format!("ip address add {}/16 dev eth0", crate::load::ADDRESS)).unwrap();
        host
    }

    /// Adds the load generator's host as the router to its pool. The head's probes of thousands of
    /// addresses would otherwise fill the table of neighbours, which all namespaces share.
    pub fn relay_host(&self) -> Network {
        let host = self.client_host();
        for subnet in crate::load::POOL_SUBNETS {
            self.network
                .run(&format!("ip route add {subnet} via {}", crate::load::ADDRESS))
                .unwrap();
        }
        host
    }

    pub fn power_on(&self, spec: &MachineSpec) -> Machine {
        Machine::power_on(&self.network, spec, &self.data.0).unwrap()
    }

    /// Asks the head for its list of nodes, and so fails if the head does not answer.
    #[track_caller]
    pub fn lists_node(&self, mac: Mac) -> bool {
        let nodes = self.data.json(&["node", "list"]);
        nodes.as_array().unwrap().iter().any(|node| node["mac"] == mac.to_string())
    }

    /// Returns what `node show --json` says, or null if it fails, as it does for an unseen node.
    pub fn node(&self, mac: Mac) -> Value {
        let shown =
            output_of(&mut self.data.command(&["--json", "node", "show", &mac.to_string()]));
        shown.map_or(Value::Null, |json| serde_json::from_str(&json).unwrap())
    }

    #[track_caller]
    pub fn wait_for_node(&self, guest: &Machine, wanted: impl Fn(&Value) -> bool) -> Value {
        let found = eventually(TIMEOUT, || Some(self.node(guest.mac)).filter(&wanted));
        let Some(node) = found else {
            panic!("{:#}\n{}", self.node(guest.mac), guest.console.tail())
        };
        node
    }

    /// Fails as soon as the node reports a problem.
    #[track_caller]
    pub fn wait_for_stage(&self, guest: &Machine, stage: &str) -> Value {
        let reached = |node: &Value| {
            let mut events = node["events"].as_array().into_iter().flatten();
            events.any(|event| event["stage"] == stage && event["outcome"] == "reached")
        };
        let node = self.wait_for_node(guest, |node| reached(node) || node["problem"].is_string());
        assert!(reached(&node), "{node:#}\n{}", guest.console.tail());
        node
    }

    #[track_caller]
    pub fn wait_for_console(&self, guest: &Machine, text: &str) {
        let found = eventually(TIMEOUT, || guest.console.log().contains(text).then_some(()));
        assert!(found.is_some(), "the console never showed {text:?}; {}", guest.console.tail());
    }

    pub fn ssh(&self, guest: &Machine, command: &str) -> Command {
        let key = self.data.path("key").display().to_string();
        self.data.command(&["node", "ssh", "-i", &key, &guest.mac.to_string(), command])
    }

    /// Runs a script in the guest. The first command that fails ends it, and the test.
    #[track_caller]
    pub fn run_in(&self, guest: &Machine, script: &str) -> String {
        let mut ssh = self.ssh(guest, "bash -euxo pipefail -c \"$(cat)\"");
        output_of(ssh.stdin(input(script))).unwrap()
    }
}
