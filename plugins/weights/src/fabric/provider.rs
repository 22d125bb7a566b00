//! Lists the devices of a libfabric provider.

use std::ffi::{CStr, CString, c_char};
use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::ptr::{null, null_mut};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use nix::libc::{AF_INET, sockaddr_in};
use serde::{Deserialize, Serialize};

use super::abi::{self, Info};
use super::library::Library;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum Provider {
    Efa,
    Verbs,
    Tcp,
    Shm,
}

impl Provider {
    /// The providers that are tried when none is chosen, best first.
    pub const AUTOMATIC: [Self; 3] = [Self::Efa, Self::Verbs, Self::Tcp];

    pub fn named(name: &str) -> Result<Self> {
        Self::from_str(name, true).ok().context("the provider must be efa, verbs, tcp or shm")
    }

    /// An RDMA card pins all memory that is registered.
    pub fn is_rdma(self) -> bool {
        matches!(self, Self::Efa | Self::Verbs)
    }

    pub fn is_encrypted(self) -> bool {
        self == Self::Tcp
    }

    /// Whether the writes to one peer land in the order in which they were posted.
    pub fn keeps_order(self) -> bool {
        self == Self::Tcp
    }

    /// A bare `tcp` is one protocol in libfabric 1.17 and another in 2.1.
    fn stack(self) -> &'static CStr {
        match self {
            Self::Efa => c"efa",
            Self::Verbs => c"verbs;ofi_rxm",
            Self::Tcp => c"tcp;ofi_rxm",
            Self::Shm => c"shm",
        }
    }
}

impl fmt::Display for Provider {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// A list of `fi_info` that libfabric allocated.
struct InfoList(*mut Info, &'static Library);

impl Drop for InfoList {
    fn drop(&mut self) {
        // SAFETY: the list is ours alone, and may be null.
        unsafe { (self.1.freeinfo)(self.0) }
    }
}

/// One entry of libfabric's list. A card has an entry for each of its addresses.
#[derive(Clone, Debug, PartialEq)]
pub struct Offer {
    /// The name of the domain.
    pub name: String,
    /// This is `None` if the entry's address is not IPv4.
    pub address: Option<Ipv4Addr>,
}

/// A device that can do all that we need.
pub struct Nic {
    _copy: InfoList,
    /// Our own copy of the device's entry.
    pub(super) info: *mut Info,
    pub provider: Provider,
    pub offer: Offer,
}

impl Nic {
    /// Finds the device with this name. Without a name, `tcp` takes the one with this address, and
    /// another provider its first.
    pub fn find(provider: Provider, name: Option<&str>, address: IpAddr) -> Result<Self> {
        let address = (provider == Provider::Tcp && name.is_none()).then_some(address);
        let mut all = Self::all(provider, address)?.into_iter();
        let found = all.find(|nic| name.is_none_or(|name| name == nic.offer.name));
        let called = name.map(|name| format!(" called {name:?}")).unwrap_or_default();
        found.with_context(|| format!("libfabric has no {provider} device{called}; see `fi_info`"))
    }

    /// Lists the provider's entries, or only those with this address.
    pub fn all(provider: Provider, address: Option<IpAddr>) -> Result<Vec<Self>> {
        let library = Library::get()?;
        let hints = hints(library, provider, address)?;
        let node = address.map(|address| CString::new(address.to_string())).transpose()?;
        let (node, flags) = node.as_ref().map_or((null(), 0), |node| (node.as_ptr(), abi::SOURCE));
        let mut list = InfoList(null_mut(), library);
        let mut nics = Vec::new();
        // SAFETY: the arguments outlive the call. Each entry that it returns has all its attributes,
        // and their names are terminated strings.
        unsafe {
            if (library.getinfo)(abi::VERSION, node, null(), flags, hints.0, &mut list.0) != 0 {
                return Ok(nics);
            }
            let mut info = list.0;
            while let Some(entry) = info.as_ref() {
                let text =
                    |text: *mut c_char| if text.is_null() { c"" } else { CStr::from_ptr(text) };
                let domain = &*entry.domain_attr;
                if text((*entry.fabric_attr).prov_name) == provider.stack()
                    && domain.cq_data_size >= size_of::<u32>()
                {
                    let copy = InfoList((library.dupinfo)(info), library);
                    ensure!(!copy.0.is_null(), "libfabric is out of memory");
                    let name = text(domain.name).to_string_lossy().into_owned();
                    let offer = Offer { name, address: ipv4_source(provider, entry) };
                    nics.push(Self { info: copy.0, _copy: copy, provider, offer });
                }
                info = entry.next;
            }
        }
        Ok(nics)
    }
}

/// # Safety
///
/// `entry` must come from `fi_getinfo`.
unsafe fn ipv4_source(provider: Provider, entry: &Info) -> Option<Ipv4Addr> {
    let is_socket_address = matches!(provider, Provider::Tcp | Provider::Verbs)
        && !entry.src_addr.is_null()
        && entry.src_addrlen >= size_of::<sockaddr_in>();
    // SAFETY: the address has at least this many bytes, and any bytes make a valid structure.
    let source = is_socket_address
        .then(|| unsafe { entry.src_addr.cast::<sockaddr_in>().read_unaligned() })?;
    (i32::from(source.sin_family) == AF_INET).then(|| u32::from_be(source.sin_addr.s_addr).into())
}

fn hints(library: &'static Library, provider: Provider, at: Option<IpAddr>) -> Result<InfoList> {
    // SAFETY: given null, it allocates an empty entry with all its attributes.
    let list = InfoList(unsafe { (library.dupinfo)(null()) }, library);
    ensure!(!list.0.is_null(), "libfabric is out of memory");
    // SAFETY: the entry has all its attributes. Freeing it frees the name, so that comes from
    // malloc.
    unsafe {
        let hints = &mut *list.0;
        hints.caps = abi::RMA | abi::WRITE | abi::REMOTE_WRITE;
        hints.mode = abi::MODE_CONTEXT | abi::MODE_CONTEXT2;
        // Ranks that choose by name must not end up in different address families.
        if at.is_none() && matches!(provider, Provider::Tcp | Provider::Verbs) {
            hints.addr_format = abi::SOCKADDR_IN;
        }
        (*hints.tx_attr).op_flags = abi::DELIVERY_COMPLETE;
        if provider.keeps_order() {
            (*hints.tx_attr).msg_order = abi::ORDER_WAW;
        }
        (*hints.ep_attr).kind = abi::EP_RDM;
        (*hints.domain_attr).threading = abi::THREAD_DOMAIN;
        (*hints.domain_attr).mr_mode =
            abi::MR_LOCAL | abi::MR_VIRT_ADDR | abi::MR_ALLOCATED | abi::MR_PROV_KEY;
        (*hints.fabric_attr).prov_name = nix::libc::strdup(provider.stack().as_ptr());
    }
    Ok(list)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs libfabric; make test runs it"]
    fn real_libfabric_lists_the_loopback_with_its_address() {
        let loopback = Offer { name: "lo".into(), address: Some(Ipv4Addr::LOCALHOST) };
        assert!(Nic::all(Provider::Tcp, None).unwrap().iter().any(|nic| nic.offer == loopback));
    }
}
