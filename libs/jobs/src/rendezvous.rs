//! How the nodes of one run find each other.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::ops::Range;

use anyhow::{Context, Result};
use rigboot_formats::Hex;

/// These lie below the ports that Linux gives to outgoing connections, and below `torchrun`'s
/// default.
const PORTS: Range<u16> = 20_000..29_000;
/// PyTorch reads these. `torchrun` takes each with `PET_` before it as the default of an option.
const TORCH_VARIABLES: [&str; 5] =
    ["MASTER_ADDR", "MASTER_PORT", "NNODES", "NODE_RANK", "NPROC_PER_NODE"];

/// One node's place in a run.
pub struct Place {
    /// The names of the run's nodes, by rank.
    pub hosts: Vec<String>,
    pub rank: u32,
    /// The command on the first node may listen on this TCP port.
    pub port: u16,
}

impl Place {
    /// Returns the place of `own` among `hosts`. The node that has reserved the port comes first.
    pub fn among(mut hosts: Vec<String>, first: &str, own: &str, port: u16) -> Result<Self> {
        hosts.sort_by_key(|host| host != first);
        let rank = hosts.iter().position(|host| host == own);
        let rank = rank.with_context(|| format!("{own} is none of the run's nodes"))? as u32;
        Ok(Self { hosts, rank, port })
    }

    /// `torchrun` starts a process for each GPU, or one if there is none.
    pub(crate) fn variables(&self, gpus: u32) -> BTreeMap<String, String> {
        let Self { hosts, rank, port } = self;
        let values = [
            hosts.first().cloned().unwrap_or_default(),
            port.to_string(),
            hosts.len().to_string(),
            rank.to_string(),
            gpus.max(1).to_string(),
        ];
        let both = |(name, value): (&str, String)| {
            [(format!("PET_{name}"), value.clone()), (name.into(), value)]
        };
        let torch = TORCH_VARIABLES.into_iter().zip(values).flat_map(both);
        torch.chain([("RIGBOOT_NODE_LIST".into(), hosts.join(","))]).collect()
    }

    pub(crate) fn sets(variable: &str) -> bool {
        TORCH_VARIABLES.contains(&variable.trim_start_matches("PET_"))
    }
}

/// A free TCP port. The command binds it only later, so the UDP port of the same number is held
/// meanwhile, and keeps other runs from choosing it.
pub struct ReservedPort {
    pub number: u16,
    _claim: UdpSocket,
}

impl ReservedPort {
    pub fn new() -> Result<Self> {
        let start = usize::from(u16::from_le_bytes(Hex::<2>::random()?.0)) % PORTS.len();
        let reserve = |number| {
            let _claim = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, number)).ok()?;
            TcpListener::bind((Ipv4Addr::UNSPECIFIED, number)).ok()?;
            Some(Self { number, _claim })
        };
        let mut numbers = PORTS.cycle().skip(start).take(PORTS.len());
        numbers.find_map(reserve).context("no port is free for MASTER_PORT")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_node_with_the_port_has_rank_0_wherever_slurm_lists_it() {
        let hosts = || ["a", "b", "c"].map(String::from).to_vec();
        let rank = |own| Place::among(hosts(), "b", own, 1).unwrap().rank;
        assert_eq!(["a", "b", "c"].map(rank), [1, 0, 2]);
        let variables = Place::among(hosts(), "b", "c", 7).unwrap().variables(8);
        let values = TORCH_VARIABLES.map(|name| variables[&format!("PET_{name}")].as_str());
        assert_eq!(values, ["b", "7", "3", "2", "8"]);
        assert!(Place::among(hosts(), "b", "d", 1).is_err());
    }
}
