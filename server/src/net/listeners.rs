//! Opens the head's ports on each interface that faces the nodes, and follows those interfaces and
//! their addresses as they come and go.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use axum::Router;
use futures_util::future::join_all;
use nix::net::if_::if_nametoindex;
use rigboot_team::ServiceDirectory;
use tokio::task::JoinSet;
use tracing::{info, warn};

use super::boot::loaders::Loaders;
use super::dhcp::{self, DhcpServer, other_servers};
use super::dns::{self, DnsServer};
use super::log_listener::{LogListener, SYSLOG_PORT};
use super::{http, log_lines, ntp, tftp};
use crate::clock::Now;
use crate::config::{Config, HostAddresses, Interface};
use crate::control::task::{Task, USUAL_PERIOD};
use crate::state::faults::{FaultKind, HeadFaults};
use crate::state::keys::Keys;
use crate::state::live_config::LiveConfig;
use crate::state::optional_ports::{FAULTS_FILE, OptionalPorts, OptionalService};

/// Each attempt to open an address may send DHCP requests to another server.
const RETRY_PAUSE: Duration = Duration::from_secs(15);

/// The servers that listen on every interface that faces the nodes.
pub struct NodeServers {
    pub config: Arc<LiveConfig>,
    pub dhcp: Arc<DhcpServer>,
    pub dns: Arc<DnsServer>,
    pub optional_ports: Arc<OptionalPorts>,
    pub loaders: Arc<Loaders>,
    pub log_listener: LogListener,
    pub keys: Arc<Keys>,
    pub boot_routes: Router,
    pub node_routes: Router,
}

/// The listeners on one address. They outlast their interface, and work again when it is back.
struct OpenAddress {
    listeners: JoinSet<()>,
    /// These say why the address has no DNS or no time server.
    port_faults: Vec<String>,
}

impl NodeServers {
    async fn open(&self, head: Ipv4Addr, config: &Config) -> Result<OpenAddress> {
        let mut listeners = JoinSet::new();
        let ports = config.ports;
        let logs =
            |port, source, parse| self.log_listener.clone().listen((head, port), source, parse);
        listeners.spawn(logs(ports.netconsole, "kernel", log_lines::from_netconsole).await?);
        listeners.spawn(tftp::listen(self.loaders.clone(), head).await?);
        listeners.spawn(http::listen((head, ports.http), self.boot_routes.clone(), None)?);
        let tls = Some(self.keys.tls.clone());
        listeners.spawn(http::listen((head, ports.tls), self.node_routes.clone(), tls)?);

        // Nodes can boot without the rest. DHCP cannot name another port for syslog, and the host's
        // own syslog may have this one.
        match logs(SYSLOG_PORT, "loader", log_lines::from_syslog).await {
            Ok(listener) => _ = listeners.spawn(listener),
            Err(error) => warn!("{error:#}"),
        }
        let names = dns::bind(head, config).await.map(|sockets| {
            listeners.spawn(self.dns.clone().serve(sockets));
            self.optional_ports.note_open(OptionalService::Dns, head);
        });
        let time = ntp::bind(head, config).await.map(|socket| {
            let Some(socket) = socket else {
                return info!("`ntp` names this machine, so your own server gives the time");
            };
            listeners.spawn(ntp::serve(socket, self.config.clone()));
            self.optional_ports.note_open(OptionalService::Time, head);
        });
        let port_faults =
            Vec::from_iter(names.err().into_iter().chain(time.err()).map(|why| format!("{why:#}")));
        port_faults.iter().for_each(|fault| warn!("{fault}"));
        Ok(OpenAddress { listeners, port_faults })
    }
}

pub struct Listeners {
    servers: NodeServers,
    faults: Arc<HeadFaults>,
    services: ServiceDirectory,
    addresses: HashMap<Interface, OpenAddress>,
    /// DHCP's sockets are bound to an interface's index, which is new when the interface is.
    dhcp: HashMap<String, (u32, JoinSet<()>)>,
    /// These addresses could not be opened, at that time and for that cause.
    failures: HashMap<Interface, (Instant, String)>,
}

impl Listeners {
    /// Fails if there are interfaces to serve, and none of them can be served.
    pub async fn start(
        servers: NodeServers,
        faults: Arc<HeadFaults>,
        services: ServiceDirectory,
    ) -> Result<Self> {
        let (addresses, dhcp, failures) = Default::default();
        let mut this = Self { servers, faults, services, addresses, dhcp, failures };
        let config = this.servers.config.get();
        this.open_all(&config, &HostAddresses::read()?, Instant::now()).await;
        match this.failures.values().next().filter(|_| this.dhcp.is_empty()) {
            Some((_, cause)) => bail!("{cause}"),
            None => Ok(this),
        }
    }

    fn is_open(&self, interface: &Interface) -> bool {
        let index = if_nametoindex(interface.name.as_str()).ok();
        self.addresses.contains_key(interface)
            && self.dhcp.get(&interface.name).map(|(own, _)| *own) == index
    }

    /// An interface that is made anew may lead to another network, so it is checked again too.
    async fn open_all(&mut self, config: &Config, host: &HostAddresses, now: Instant) {
        self.failures.retain(|_, (at, _)| now - *at < RETRY_PAUSE);
        let due = (config.interfaces.iter())
            .filter(|own| host.has(own) && !self.is_open(own) && !self.failures.contains_key(own));
        let checks = due.map(async |own| (own, other_servers::require_none(own, config).await));
        for (interface, checked) in join_all(Vec::from_iter(checks)).await {
            let opened = match checked {
                Ok(_) => self.open(interface, config).await,
                Err(error) => Err(error),
            };
            if let Err(error) = opened {
                self.failures.insert(interface.clone(), (now, format!("{error:#}")));
            }
        }
    }

    /// DNS and time come before DHCP, so that the very first lease names them.
    async fn open(&mut self, interface: &Interface, config: &Config) -> Result<()> {
        let Interface { name, address } = interface;
        if !self.addresses.contains_key(interface) {
            self.addresses
                .insert(interface.clone(), self.servers.open(address.addr(), config).await?);
            let faults = Vec::from_iter(self.addresses.values().flat_map(|own| &own.port_faults));
            if let Err(error) = self.services.put(FAULTS_FILE, &faults) {
                warn!("{error:#}");
            }
        }
        let index = if_nametoindex(name.as_str())?;
        if self.dhcp.get(name).is_none_or(|(own, _)| *own != index) {
            let mut listeners = JoinSet::new();
            for port in [dhcproto::v4::SERVER_PORT, dhcp::PROXY_PORT] {
                listeners.spawn(dhcp::listen(self.servers.dhcp.clone(), name, port)?);
            }
            self.dhcp.insert(name.clone(), (index, listeners));
            info!("serving {name} at {address}");
        }
        Ok(())
    }

    /// Closes what the configuration no longer has, and what has lost one of its listeners.
    async fn close_unwanted(&mut self, config: &Config) {
        let addresses = self.addresses.extract_if(|interface, open| {
            !config.interfaces.contains(interface) || open.listeners.try_join_next().is_some()
        });
        for (interface, mut open) in Vec::from_iter(addresses) {
            open.listeners.shutdown().await;
            self.servers.optional_ports.note_closed(interface.address.addr());
            info!("no longer serving {} at {}", interface.name, interface.address);
        }
        let is_open = |name: &String| self.addresses.keys().any(|own| own.name == *name);
        let dhcp = self.dhcp.extract_if(|name, (_, listeners)| {
            !is_open(name) || listeners.try_join_next().is_some()
        });
        for (_, (_, mut listeners)) in Vec::from_iter(dhcp) {
            listeners.shutdown().await;
        }
    }

    fn fault_of(&self, interface: &Interface, host: &HostAddresses) -> Option<String> {
        let Interface { name, address } = interface;
        if !host.has(interface) {
            return Some(format!("the head waits for {name} to be up with the address {address}"));
        }
        self.failures
            .get(interface)
            .map(|(_, cause)| format!("the head serves no node on {name}: {cause}"))
    }
}

impl Task for Listeners {
    const PURPOSE: &str = "follow the interfaces";

    async fn tick(&mut self, now: Now) -> Result<Duration> {
        let config = self.servers.config.get();
        let host = HostAddresses::read()?;
        self.close_unwanted(&config).await;
        self.open_all(&config, &host, now.instant).await;
        let waiting = config
            .waiting
            .iter()
            .map(|own| format!("the head waits for {}: {}", own.interface, own.cause));
        let faults = Vec::from_iter(
            waiting.chain(config.interfaces.iter().filter_map(|own| self.fault_of(own, &host))),
        );
        self.faults.set(FaultKind::Interface, (!faults.is_empty()).then(|| faults.join("; ")));
        Ok(USUAL_PERIOD)
    }
}
