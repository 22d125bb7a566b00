//! Keeps the table of names up to date, for DNS and for the head's `/etc/hosts`.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use rigboot_formats::{Mac, Name};
use rigboot_services::hosts::{HOSTS_FILE, Host};
use rigboot_team::ServiceDirectory;
use rusqlite::Connection;

use super::task::{Task, USUAL_PERIOD};
use crate::clock::Now;
use crate::config::Config;
use crate::model::boot::BootNumber;
use crate::state::leases::Leases;
use crate::state::links::Links;
use crate::state::live_config::LiveConfig;
use crate::state::names::{NameTable, NamedNode, Names};
use crate::status::cache::StatusCache;
use crate::status::cached_node::CachedNode;
use crate::store::{Store, boots};

/// Reading in small batches keeps a lease from waiting long behind one job of the database's.
const NODES_PER_READ: usize = 100;
/// A machine that is no node may lease a node's former address, and no node's status shows that.
const REBUILD_PERIOD: Duration = Duration::from_secs(30);

pub struct NameSync {
    pub config: Arc<LiveConfig>,
    pub store: Store,
    pub links: Arc<Links>,
    pub leases: Arc<Leases>,
    pub status: Arc<StatusCache>,
    pub names: Arc<Names>,
    pub services: ServiceDirectory,
    pub done: NamedSoFar,
}

/// What earlier ticks have dealt with.
#[derive(Default)]
pub struct NamedSoFar {
    nodes: HashMap<Mac, SeenNode>,
    built: Option<(Instant, Arc<Config>)>,
    published: Option<Vec<Host>>,
}

struct SeenNode {
    status: Arc<CachedNode>,
    admitted: Option<AdmittedBoot>,
}

/// Anyone can begin a boot in a node's name, so only a boot that has registered counts.
struct AdmittedBoot {
    number: BootNumber,
    name: Name,
    /// `node apply` has replaced this name. It is not stored, so a restart of the head ends it.
    former_name: Option<Name>,
    address: Ipv4Addr,
}

fn admitted_boot(
    database: &Connection,
    mac: Mac,
    connected: Option<BootNumber>,
) -> Result<Option<AdmittedBoot>> {
    let boot = match boots::current(database, mac, connected)? {
        Some(boot) if boot.inventory.is_some() => Some(boot),
        _ => boots::of_node(database, mac)?.into_iter().find(|boot| boot.inventory.is_some()),
    };
    Ok(boot.and_then(|boot| {
        let name = boot.plan?.settings.name;
        Some(AdmittedBoot { number: boot.number, name, former_name: None, address: boot.address? })
    }))
}

impl AdmittedBoot {
    fn follow(&mut self, before: Self) {
        if self.number == before.number {
            self.former_name =
                (self.name != before.name).then_some(before.name).or(before.former_name);
        }
    }
}

impl SeenNode {
    fn may_be_outdated_by(&self, status: &Arc<CachedNode>) -> bool {
        let place = |node: &CachedNode| (node.address, node.online, node.is_registered);
        let awaits_rename = self.admitted.as_ref().is_some_and(|boot| boot.name != status.name);
        !Arc::ptr_eq(&self.status, status)
            && (awaits_rename
                || self.status.name != status.name
                || place(&self.status) != place(status))
    }
}

impl Task for NameSync {
    const PURPOSE: &str = "update the nodes' names";

    async fn tick(&mut self, now: Now) -> Result<Duration> {
        self.status.refresh(now).await?;
        self.read_changed_nodes().await?;
        let config = self.config.get();
        let is_current = self.done.built.as_ref().is_some_and(|(at, with)| {
            now.instant < *at + REBUILD_PERIOD && Arc::ptr_eq(with, &config)
        });
        if !is_current {
            let table = Arc::new(self.build(&config));
            self.names.replace(table.clone());
            self.publish(&table, &config)?;
            self.done.built = Some((now.instant, config));
        }
        Ok(USUAL_PERIOD)
    }
}

impl NameSync {
    async fn read_changed_nodes(&mut self) -> Result<()> {
        let NamedSoFar { nodes, built, .. } = &mut self.done;
        let mut changed = self.status.all();
        changed.retain(|now| nodes.get(&now.mac).is_none_or(|seen| seen.may_be_outdated_by(now)));
        let count = nodes.len();
        nodes.retain(|mac, _| self.status.get(*mac).is_some());
        if !changed.is_empty() || nodes.len() != count {
            *built = None;
        }
        for batch in changed.chunks(NODES_PER_READ) {
            let with_link = |node: &Arc<CachedNode>| (node.clone(), self.links.connected(node.mac));
            let batch = Vec::from_iter(batch.iter().map(with_link));
            let read = self.store.run(move |database| {
                let read_one = |(status, connected): (Arc<CachedNode>, _)| {
                    let admitted = admitted_boot(database, status.mac, connected)?;
                    Ok((status.mac, SeenNode { status, admitted }))
                };
                batch.into_iter().map(read_one).collect::<Result<Vec<_>>>()
            });
            for (mac, mut node) in read.await? {
                let before = nodes.remove(&mac).and_then(|seen| seen.admitted);
                if let Some((boot, before)) = node.admitted.as_mut().zip(before) {
                    boot.follow(before);
                }
                nodes.insert(mac, node);
            }
        }
        Ok(())
    }

    fn build(&self, config: &Arc<Config>) -> NameTable {
        let named = |(&mac, SeenNode { status, admitted }): (&Mac, &SeenNode)| {
            let still_has = |address| {
                config.network_of(address).is_some_and(|network| {
                    status.online
                        || network.proxy
                        || self.leases.lock(config).address_of(mac) == Some(address)
                })
            };
            let boot = admitted.as_ref().filter(|boot| still_has(boot.address));
            let fixed = config.nodes.get(mac).and_then(|node| node.address);
            Some(NamedNode {
                name: config.nodes.name_of(mac),
                running_name: boot.map(|boot| boot.name.clone()),
                former_name: boot.and_then(|boot| boot.former_name.clone()),
                address: boot.map(|boot| boot.address).or(fixed)?,
                online: status.online,
                boot: boot.map(|boot| boot.number),
            })
        };
        NameTable::new(self.done.nodes.iter().filter_map(named).collect(), &self.names.of_head)
    }

    /// The machine's own host name is left out, since the operator decides where that leads.
    fn publish(&mut self, table: &NameTable, config: &Config) -> Result<()> {
        let head = config.interfaces.first().map(|interface| interface.address.addr());
        let host = |(address, name): (Ipv4Addr, &Name)| {
            let domain = config.network_of(address)?.domain.clone();
            Some(Host { address, name: name.clone(), domain })
        };
        let all = head.zip(self.names.of_head.first()).into_iter().chain(table.sorted());
        let hosts = Vec::from_iter(all.filter_map(host));
        if self.done.published.as_ref() != Some(&hosts) {
            self.services.put(HOSTS_FILE, &hosts)?;
            self.done.published = Some(hosts);
        }
        Ok(())
    }
}
