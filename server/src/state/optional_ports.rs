//! Where the head serves DNS and time. It starts without either if another program has the port,
//! and then sends no node there.

use std::collections::HashSet;
use std::net::Ipv4Addr;

use parking_lot::RwLock;

use crate::config::{Config, Network};

/// `doctor` reads the faults of a running head from this file in `services/`.
pub const FAULTS_FILE: &str = "port-faults.json";

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum OptionalService {
    Dns,
    Time,
}

#[derive(Default)]
pub struct OptionalPorts(RwLock<HashSet<(OptionalService, Ipv4Addr)>>);

impl OptionalPorts {
    pub fn note_open(&self, service: OptionalService, head: Ipv4Addr) {
        self.0.write().insert((service, head));
    }

    pub fn note_closed(&self, head: Ipv4Addr) {
        self.0.write().retain(|(_, address)| *address != head);
    }

    pub fn is_open(&self, service: OptionalService, head: Ipv4Addr) -> bool {
        self.0.read().contains(&(service, head))
    }

    pub fn serves(&self, service: OptionalService, network: &Network, config: &Config) -> bool {
        let mut interfaces = network.reached_through(&config.interfaces).peekable();
        interfaces.peek().is_some()
            && interfaces.all(|interface| self.is_open(service, interface.address.addr()))
    }
}
