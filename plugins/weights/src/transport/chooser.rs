//! Tries the providers and the cards, and opens a rank's endpoint.

use std::net::IpAddr;

use anyhow::{Context, Result, anyhow};

use super::cards::{self, Card};
use super::{Transport, fallback, spread};
use crate::fabric::{Endpoint, Nic, Provider};
use crate::launch::RankOptions;

/// What a rank can bring to a job.
pub struct Usable {
    /// The best provider comes first.
    pub providers: Vec<Provider>,
    /// Why none of the providers is RDMA, with the remedy.
    pub without_rdma: Option<String>,
}

pub struct Chooser {
    provider: Option<Provider>,
    device: Option<String>,
    local_rank: u32,
    cards: Vec<Card>,
    without_rdma: Option<String>,
    /// Our own address on the route to the coordinator.
    pub route: IpAddr,
}

impl Chooser {
    pub fn new(options: &RankOptions, route: IpAddr) -> Self {
        Self {
            provider: options.provider,
            device: options.device.clone(),
            local_rank: options.local_rank,
            cards: cards::of_this_machine(),
            without_rdma: None,
            route,
        }
    }

    /// Fails if this rank can use no provider.
    pub fn probe(&mut self) -> Result<Usable> {
        let mut providers = Vec::new();
        let mut refusal = None;
        let mut last_error = None;
        let tried = self.provider.as_ref().map_or(&Provider::AUTOMATIC[..], std::slice::from_ref);
        for &provider in tried {
            // A card that is listed may still refuse an endpoint, and Ethernet should then take
            // over.
            let outcome = self.nics(provider).and_then(|nics| match provider.is_rdma() {
                true => open_first(nics, 1).map(drop).inspect_err(|error| {
                    refusal = Some(format!("{error:#}; FI_LOG_LEVEL=warn shows why"));
                }),
                false => Ok(()),
            });
            match outcome {
                Ok(()) => providers.push(provider),
                Err(error) => last_error = Some(error),
            }
        }
        if let Some(error) = last_error.filter(|_| providers.is_empty()) {
            return Err(error);
        }
        let has_rdma = providers.iter().any(|provider| provider.is_rdma());
        self.without_rdma = (!has_rdma).then(|| match (self.provider, &self.device) {
            (Some(provider), _) => format!("its provider is set to {provider}"),
            (None, Some(device)) => refusal.unwrap_or(format!("its device is set to {device}")),
            (None, None) => refusal.unwrap_or_else(|| fallback::why_none_is_offered(&self.cards)),
        });
        Ok(Usable { providers, without_rdma: self.without_rdma.clone() })
    }

    /// `cause` is the coordinator's account of why the job has no RDMA.
    pub fn open(
        &self,
        provider: Provider,
        peers: usize,
        cause: Option<&str>,
    ) -> Result<(Endpoint, Transport)> {
        let (endpoint, device) = open_first(self.nics(provider)?, peers)?;
        let is_fallback =
            provider == Provider::Tcp && self.provider.is_none() && self.device.is_none();
        let warning = is_fallback.then(|| {
            let cause = self.without_rdma.as_deref().or(cause);
            let cause = cause.unwrap_or("the ranks have no RDMA provider in common");
            format!("the weights go over TCP on {device}, not over RDMA: {cause}")
        });
        Ok((endpoint, Transport { provider, device, warning }))
    }

    /// Returns the NICs to try, best first. There is at least one.
    fn nics(&self, provider: Provider) -> Result<Vec<Nic>> {
        if self.device.is_some() || !provider.is_rdma() {
            return Ok(vec![Nic::find(provider, self.device.as_deref(), self.route)?]);
        }
        let mut listed = Nic::all(provider, None)?;
        let offers = Vec::from_iter(listed.iter().map(|nic| nic.offer.clone()));
        let order = spread::order(provider, &offers, &self.cards, self.route, self.local_rank);
        let take = |offer| Some(listed.remove(listed.iter().position(|nic| &nic.offer == offer)?));
        let mut nics = Vec::from_iter(order.into_iter().filter_map(take));
        // The card that leads to the coordinator serves even if it has only an IPv6 address.
        if nics.is_empty() && provider == Provider::Verbs && !self.route.is_loopback() {
            nics.extend(Nic::all(provider, Some(self.route))?.into_iter().next());
        }
        (!nics.is_empty()).then_some(nics).with_context(|| match provider {
            Provider::Verbs => {
                let cause = fallback::why_none_is_offered(&self.cards);
                format!("libfabric has no verbs device: {cause}")
            }
            _ => format!("libfabric has no {provider} device; see `fi_info`"),
        })
    }
}

/// Also returns the name of the NIC that opened. If none does, the error is that of the first.
fn open_first(nics: Vec<Nic>, peers: usize) -> Result<(Endpoint, String)> {
    let mut first_error = None;
    for nic in nics {
        let name = nic.offer.name.clone();
        match Endpoint::open(nic, peers) {
            Ok(endpoint) => return Ok((endpoint, name)),
            Err(error) => first_error.get_or_insert(error.context(format!("cannot use {name}"))),
        };
    }
    Err(first_error.unwrap_or_else(|| anyhow!("libfabric has no device")))
}
