//! The head: one process that leases addresses, serves boots, registers nodes and judges proofs.

pub mod api;
pub mod backup;
mod boot;
pub mod config;
mod dhcp;
pub mod doctor;
mod fleet;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
pub mod gc;
mod http;
mod jobs;
mod keys;
mod logs;
mod overview;
mod peers;
mod plan;
mod power;
mod releases;
mod rollout;
mod secrets;
mod serve;
mod store;
mod tftp;
mod throttle;
mod validator;
mod web;
mod webhook;

use std::sync::Arc;

use rigboot_delivery::store::Artifacts;
use rigboot_spool::unix_ms;
pub use serve::serve;
use tokio::sync::watch;

/// What all services share.
struct Head {
    started_ms: u64,
    source: config::Source,
    config: watch::Sender<Arc<config::Config>>,
    /// Why the files on disk are not the configuration in force.
    config_fault: watch::Sender<Option<String>>,
    artifacts: Artifacts,
    keys: keys::Keys,
    store: store::Store,
    releases: releases::Releases,
    links: fleet::Links,
    roster: fleet::Roster,
    overview: overview::Overview,
    secrets: secrets::Secrets,
    power: power::Switchboard,
    rollouts: rollout::Rollouts,
    dhcp: std::sync::OnceLock<Arc<dhcp::Service>>,
    logs: logs::Logs,
    /// Several times what a whole site says as it boots.
    news: throttle::Throttle<20_000>,
    blobs: boot::blobs::Mappings,
    gates: boot::turns::Gates,
    peers: peers::Peers,
    jobs: jobs::Jobs,
    loaders: boot::loaders::Cache,
    ports: config::Ports,
    proof_turns: Arc<tokio::sync::Semaphore>,
}

impl Head {
    fn config(&self) -> Arc<config::Config> {
        self.config.borrow().clone()
    }

    /// Until then, a node without a link may just not have noticed that the head is back.
    fn reconnected_ms(&self) -> u64 {
        self.started_ms + 4 * rigboot_formats::wire::HEARTBEAT.as_millis() as u64
    }
}

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        ..Default::default()
    }
}
