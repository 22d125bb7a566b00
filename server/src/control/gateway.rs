//! Tells `rigboot gateway` which networks to route, and warns while it does not.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use rigboot_services::gateway::{self, GatewaySettings, RoutedNetwork};
use rigboot_team::ServiceDirectory;
use tracing::{info, warn};

use super::task::{Task, USUAL_PERIOD};
use crate::clock::Now;
use crate::config::{Config, Network};
use crate::state::live_config::LiveConfig;

/// The service may start a little after the head, and takes a moment to follow a change.
const GRACE_MS: u64 = 10_000;

pub struct GatewaySync {
    pub config: Arc<LiveConfig>,
    pub services: ServiceDirectory,
    pub done: RoutedSoFar,
}

/// What earlier ticks have dealt with.
#[derive(Default)]
pub struct RoutedSoFar {
    /// The settings were published at this time.
    published: Option<(GatewaySettings, u64)>,
    /// The log last said this about the service.
    said: String,
}

/// A proxy's network counts as outside, since it has other people's machines on it.
pub fn settings(config: &Config) -> GatewaySettings {
    let routed = |network: &Network| RoutedNetwork {
        subnet: network.subnet,
        interfaces: (network.reached_through(&config.interfaces))
            .map(|interface| interface.name.clone())
            .collect(),
        gateway: network.gateway,
    };
    let own = config.networks.iter().filter(|network| !network.proxy);
    GatewaySettings { networks: own.map(routed).collect() }
}

impl Task for GatewaySync {
    const PURPOSE: &str = "instruct the gateway";

    async fn tick(&mut self, now: Now) -> Result<Duration> {
        let wanted = settings(&self.config.get());
        let since_ms = match &self.done.published {
            Some((published, since_ms)) if *published == wanted => *since_ms,
            _ => {
                self.services.put(gateway::SETTINGS_FILE, &wanted)?;
                self.done.published = Some((wanted.clone(), now.unix_ms));
                now.unix_ms
            }
        };
        if wanted.is_on() && now.unix_ms.abs_diff(since_ms) >= GRACE_MS {
            let outcome = gateway::check(&self.services, now.unix_ms);
            let text = outcome.as_ref().map_or_else(|error| format!("{error:#}"), String::clone);
            match outcome {
                _ if text == self.done.said => {}
                Ok(_) => info!("{text}"),
                Err(_) => warn!("{text}"),
            }
            self.done.said = text;
        }
        Ok(USUAL_PERIOD)
    }
}
