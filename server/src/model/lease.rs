//! A DHCP lease.

use std::net::Ipv4Addr;

use rigboot_formats::Mac;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lease {
    pub mac: Mac,
    pub address: Ipv4Addr,
    /// The lease ends at this Unix time, in seconds.
    pub expires: u64,
}
