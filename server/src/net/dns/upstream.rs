//! Passes questions on to the site's resolvers, and caches their answers.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hickory_resolver::config::{NameServerConfig, ResolveHosts, ResolverConfig};
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use hickory_resolver::net::{DnsError, NetError};
use hickory_resolver::proto::op::{Query, ResponseCode};
use hickory_resolver::{TokioResolver, system_conf};
use parking_lot::Mutex;

use super::zone::Answer;
use crate::config::{Config, Network};

const ATTEMPT_TIME: Duration = Duration::from_secs(2);
/// A client gives up after five seconds, and should hear of a failure before that.
const TOTAL_TIME: Duration = Duration::from_secs(4);
const RESOLV_CONF: &str = "/etc/resolv.conf";
const RESOLV_CONF_PERIOD: Duration = Duration::from_secs(5);
/// Lists of servers that are no longer in use are dropped when there are this many.
const MAX_RESOLVERS: usize = 64;

#[derive(Default)]
pub struct Upstreams {
    resolvers: Mutex<HashMap<Vec<IpAddr>, Arc<TokioResolver>>>,
    own: Mutex<ResolvConf>,
}

#[derive(Default)]
struct ResolvConf {
    read_at: Option<Instant>,
    text: Vec<u8>,
    servers: Vec<IpAddr>,
}

impl ResolvConf {
    fn servers(&mut self) -> Vec<IpAddr> {
        if self.read_at.is_none_or(|then| then.elapsed() > RESOLV_CONF_PERIOD) {
            self.read_at = Some(Instant::now());
            let text = std::fs::read(RESOLV_CONF).unwrap_or_default();
            // The parser logs each line that it does not know, so it sees a text only once.
            if text != self.text {
                let parsed = system_conf::parse_resolv_conf(&text).into_iter();
                let servers = parsed.flat_map(|(settings, _)| settings.name_servers);
                self.servers = servers.map(|server| server.ip).collect();
                self.text = text;
            }
        }
        self.servers.clone()
    }
}

impl Upstreams {
    pub async fn ask(&self, query: &Query, network: &Network, config: &Config) -> Answer {
        let Some(resolver) = self.resolver(self.servers(network, config)) else {
            return ResponseCode::ServFail.into();
        };
        let lookup = resolver.lookup(query.name.clone(), query.query_type);
        match tokio::time::timeout(TOTAL_TIME, lookup).await {
            Ok(Ok(found)) => {
                Answer { records: found.answers().into(), ..ResponseCode::NoError.into() }
            }
            Ok(Err(NetError::Dns(DnsError::NoRecordsFound(none)))) => Answer {
                soa: none.soa.map(|soa| soa.into_record_of_rdata()),
                ..none.response_code.into()
            },
            _ => ResponseCode::ServFail.into(),
        }
    }

    /// The head never asks itself, whichever list names it.
    fn servers(&self, network: &Network, config: &Config) -> Vec<IpAddr> {
        let is_other = |server: &IpAddr| {
            config.interfaces.iter().all(|interface| interface.address.addr() != *server)
        };
        let named = Vec::from_iter(network.dns.iter().map(|&dns| dns.into()).filter(is_other));
        if named.is_empty() {
            self.own.lock().servers().into_iter().filter(is_other).collect()
        } else {
            named
        }
    }

    fn resolver(&self, servers: Vec<IpAddr>) -> Option<Arc<TokioResolver>> {
        let mut resolvers = self.resolvers.lock();
        if servers.is_empty() || resolvers.contains_key(&servers) {
            return resolvers.get(&servers).cloned();
        }
        let list = servers.iter().copied().map(NameServerConfig::udp_and_tcp).collect();
        let mut builder = TokioResolver::builder_with_config(
            ResolverConfig::from_name_servers(list),
            TokioRuntimeProvider::default(),
        );
        let options = builder.options_mut();
        options.timeout = ATTEMPT_TIME;
        // The head's /etc/hosts has addresses that are right only on the head, such as 127.0.1.1.
        options.use_hosts_file = ResolveHosts::Never;
        let resolver = Arc::new(builder.build().ok()?);
        if resolvers.len() >= MAX_RESOLVERS {
            resolvers.clear();
        }
        resolvers.insert(servers, resolver.clone());
        Some(resolver)
    }
}
