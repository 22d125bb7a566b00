//! Decides what the head answers by itself. It does no I/O.

use std::net::Ipv4Addr;

use hickory_resolver::proto::op::{Query, ResponseCode};
use hickory_resolver::proto::rr::rdata::{PTR, SOA};
use hickory_resolver::proto::rr::{Name as DnsName, RData, Record, RecordType};
use ipnet::IpNet;
use rigboot_formats::Name;
use rigboot_formats::wire::Domain;

use crate::config::Config;
use crate::state::names::NameTable;

const TTL_SECONDS: u32 = 30;
/// A node that is unknown now may register at any moment.
const UNKNOWN_TTL_SECONDS: u32 = 2;

/// The part of a response that depends on the question.
pub struct Answer {
    pub code: ResponseCode,
    pub records: Vec<Record>,
    /// This says for how long the client may remember that there are no records.
    pub soa: Option<Record>,
}

impl From<ResponseCode> for Answer {
    fn from(code: ResponseCode) -> Self {
        Self { code, records: Vec::new(), soa: None }
    }
}

pub struct Zone<'a> {
    pub config: &'a Config,
    pub table: &'a NameTable,
    pub head_names: &'a [Name],
    /// This is the address at which the client has reached the head.
    pub head: Ipv4Addr,
}

impl Zone<'_> {
    /// Returns `None` for a question that the site's resolvers must answer.
    pub fn answer(&self, query: &Query) -> Option<Answer> {
        match query.name.parse_arpa_name() {
            Ok(IpNet::V4(net)) if net.prefix_len() == 32 => self.reverse(query, net.addr()),
            _ => self.forward(query),
        }
    }

    /// A node has its name in every network's domain, so short names work between networks.
    fn forward(&self, query: &Query) -> Option<Answer> {
        let text = query.name.to_lowercase().to_ascii();
        let text = text.trim_end_matches('.');
        let (label, domain) = text.split_once('.').unwrap_or((text, ""));
        let is_ours = domain.is_empty()
            || self.config.networks.iter().any(|network| network.domain.as_str() == domain);
        let name = label.parse::<Name>().ok().filter(|_| is_ours);
        if let Some(address) = name.and_then(|name| self.address_of(&name)) {
            return Some(found(query, RData::A(address.into())));
        }
        // A domain that the operator chose may have other machines in the site's DNS.
        match text.strip_suffix(Domain::default().as_str())? {
            "" => Some(nothing(ResponseCode::NoError, query.name.clone(), TTL_SECONDS)),
            start => start.ends_with('.').then(|| unknown(query)),
        }
    }

    fn address_of(&self, name: &Name) -> Option<Ipv4Addr> {
        if self.head_names.contains(name) { Some(self.head) } else { self.table.address_of(name) }
    }

    fn reverse(&self, query: &Query, address: Ipv4Addr) -> Option<Answer> {
        let network = self.config.network_of(address)?;
        let is_head = self.config.interfaces.iter().any(|own| own.address.addr() == address);
        match if is_head { self.head_names.first() } else { self.table.name_at(address) } {
            Some(name) => {
                let full = DnsName::from_ascii(format!("{name}.{}.", network.domain)).ok()?;
                Some(found(query, RData::PTR(PTR(full))))
            }
            None => (!network.proxy && network.dns.is_empty()).then(|| unknown(query)),
        }
    }
}

fn found(query: &Query, data: RData) -> Answer {
    if ![data.record_type(), RecordType::ANY].contains(&query.query_type) {
        return nothing(ResponseCode::NoError, query.name.base_name(), TTL_SECONDS);
    }
    let records = vec![Record::from_rdata(query.name.clone(), TTL_SECONDS, data)];
    Answer { records, ..ResponseCode::NoError.into() }
}

fn unknown(query: &Query) -> Answer {
    nothing(ResponseCode::NXDomain, query.name.base_name(), UNKNOWN_TTL_SECONDS)
}

/// No server copies the zone, so only the SOA's last field means anything.
fn nothing(code: ResponseCode, zone: DnsName, ttl: u32) -> Answer {
    let soa = RData::SOA(SOA::new(zone.clone(), DnsName::root(), 1, 3600, 600, 86_400, ttl));
    Answer { soa: Some(Record::from_rdata(zone, ttl, soa)), ..code.into() }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::state::names::NamedNode;

    fn ask(name: DnsName, kind: RecordType) -> String {
        let config = crate::config::tests::parse(
            "[[network]]\ninterface = 'lan0'
            [[network]]\nsubnet = '10.8.0.0/24'\nproxy = true\ndomain = 'example.org'",
        )
        .unwrap();
        let node = NamedNode {
            name: "rig1".parse().unwrap(),
            running_name: None,
            former_name: None,
            address: [10, 8, 0, 5].into(),
            online: true,
            boot: Some(1),
        };
        let zone = Zone {
            config: &config,
            table: &NameTable::new(vec![node], &[]),
            head_names: &["head", "boss"].map(|name| name.parse().unwrap()),
            head: [10, 0, 0, 1].into(),
        };
        match zone.answer(&Query::query(name, kind)) {
            None => "passed on".into(),
            Some(Answer { records, code, .. }) if records.is_empty() => format!("{code:?}"),
            Some(answer) => answer.records[0].data.to_string(),
        }
    }

    #[test]
    fn the_head_answers_for_its_nodes_and_passes_on_what_the_site_may_know() {
        use RecordType::{A, AAAA, PTR};
        for (name, kind, expected) in [
            ("rig1.", A, "10.8.0.5"),
            ("RIG1.Example.org.", A, "10.8.0.5"),
            ("rig1.rigboot.internal.", A, "10.8.0.5"),
            ("boss.example.org.", A, "10.0.0.1"),
            ("rig1.example.org.", AAAA, "NoError"),
            ("rigboot.internal.", A, "NoError"),
            ("rig2.rigboot.internal.", A, "NXDomain"),
            ("rig1.org.rigboot.internal.", A, "NXDomain"),
            ("notrigboot.internal.", A, "passed on"),
            ("www.example.org.", A, "passed on"),
            ("rig1.example.net.", A, "passed on"),
            ("5.0.8.10.in-addr.arpa.", PTR, "rig1.example.org."),
            ("1.0.0.10.in-addr.arpa.", PTR, "head.rigboot.internal."),
            ("6.0.0.10.in-addr.arpa.", PTR, "NXDomain"),
            ("6.0.8.10.in-addr.arpa.", PTR, "passed on"),
        ] {
            assert_eq!(ask(DnsName::from_ascii(name).unwrap(), kind), expected, "{name}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn only_a_nodes_own_labels_lead_to_it(labels in prop::collection::vec("rig1|example|org|rig1\\.example|in-addr|arpa|[^a-zA-Z]{1,3}", 0..4)) {
            let name = DnsName::from_labels(labels.iter().map(String::as_bytes)).unwrap();
            let is_node = labels == ["rig1"] || labels == ["rig1", "example", "org"];
            prop_assert_eq!(ask(name, RecordType::A) == "10.8.0.5", is_node);
        }
    }
}
