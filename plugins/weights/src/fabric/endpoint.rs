//! An endpoint for reliable datagrams, with its completion queue and registered memory.

use std::cell::UnsafeCell;
use std::ffi::c_int;
use std::ops::Range;
use std::ptr::null_mut;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rigboot_formats::Hex;
use serde::{Deserialize, Serialize};

pub use super::abi::RmaIov as Span;
use super::abi::{self, Object};
use super::library::Library;
use super::{Nic, Provider};
use crate::memory::Memory;

const MAX_WRITES_IN_FLIGHT: usize = 512;
const QUEUE_ENTRIES: usize = 16_384;
const ENTRIES_PER_POLL: usize = 64;
const MAX_ADDRESS_BYTES: usize = 256;
/// The pause between polls of a queue that has no descriptor to sleep on.
const PAUSE: Duration = Duration::from_micros(50);

/// Owns a libfabric object, and closes it when dropped.
struct Owned<T>(*mut Object<T>);

impl<T> Owned<T> {
    fn open(action: &str, open: impl FnOnce(*mut *mut Object<T>) -> c_int) -> Result<Self> {
        let mut object = null_mut();
        Library::get()?.check(open(&mut object), action)?;
        Ok(Self(object))
    }

    fn fid(&self) -> *mut abi::Fid {
        self.0.cast()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the object is open, and all that depends on it has been dropped before it.
        unsafe { ((*(*self.fid()).ops).close)(self.fid()) };
    }
}

/// What a peer needs in order to write to the first byte of registered memory.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Region(pub u64, pub u64);

#[derive(Clone, Copy)]
pub struct Registration(usize);

#[derive(Clone, Copy)]
pub struct Peer(u64);

pub enum Completion {
    /// One of our writes, by its tag, has been delivered.
    Delivered(usize),
    /// A write has failed. Its tag is known if the provider says which write it was.
    Failed(Option<usize>, String),
    /// A peer's write with this immediate value has landed. Those without one go unnoticed.
    Landed(u32),
}

/// Fields drop in order: the endpoint stops all access to memory before that is released.
pub struct Endpoint {
    ep: Owned<abi::EpTables>,
    registered: Vec<(Owned<abi::MrFields>, Memory)>,
    av: Owned<*const abi::AvOps>,
    cq: Owned<*const abi::CqOps>,
    domain: Owned<abi::DomainTables>,
    _fabric: Owned<*const abi::FabricOps>,
    contexts: Box<[UnsafeCell<abi::Context>]>,
    /// The tag of the write that uses each context.
    tags: Vec<usize>,
    free_contexts: Vec<usize>,
    library: &'static Library,
    can_sleep: bool,
    has_virtual_addresses: bool,
    key_mask: u64,
    /// How many spans one write may scatter to.
    pub max_spans: usize,
    _nic: Nic,
}

// SAFETY: under FI_THREAD_DOMAIN any thread may use a domain, one at a time. This is not `Sync`.
unsafe impl Send for Endpoint {}

impl Endpoint {
    pub fn open(nic: Nic, peers: usize) -> Result<Self> {
        let library = Library::get()?;
        let info = nic.info;
        // SAFETY: `info` is a whole entry from fi_getinfo, and each call goes through the table of
        // an object that was just opened. On an error, locals close in the reverse order.
        unsafe {
            let fabric = Owned::open("open the fabric", |out| {
                (library.fabric)((*info).fabric_attr, out, null_mut())
            })?;
            let domain = Owned::open("open the device", |out| {
                ((*(*fabric.0).rest).domain)(fabric.0, info, out, null_mut())
            })?;
            let ops = &*(*domain.0).rest.ops;
            let queue = |wait_obj| {
                let mut attr = abi::CqAttr {
                    size: QUEUE_ENTRIES,
                    format: abi::CQ_FORMAT_DATA,
                    wait_obj,
                    ..Default::default()
                };
                Owned::open("open a queue", |out| {
                    (ops.cq_open)(domain.0, &mut attr, out, null_mut())
                })
            };
            let has_descriptor = matches!(nic.provider, Provider::Tcp | Provider::Verbs);
            let waitable = has_descriptor.then(|| queue(abi::WAIT_FD).ok()).flatten();
            let can_sleep = waitable.is_some();
            let cq = waitable.map_or_else(|| queue(abi::WAIT_NONE), Ok)?;
            let mut attr = abi::AvAttr { kind: abi::AV_TABLE, count: peers, ..Default::default() };
            let av = Owned::open("open an address table", |out| {
                (ops.av_open)(domain.0, &mut attr, out, null_mut())
            })?;
            let ep = Owned::open("open an endpoint", |out| {
                (ops.endpoint)(domain.0, info, out, null_mut())
            })?;
            let abi::FidOps { bind, control, .. } = &*(*ep.fid()).ops;
            library.check(bind(ep.fid(), av.fid(), 0), "bind the address table")?;
            library.check(bind(ep.fid(), cq.fid(), abi::TRANSMIT | abi::RECV), "bind the queue")?;
            library.check(control(ep.fid(), abi::ENABLE, null_mut()), "enable the endpoint")?;

            let transmit = &*(*info).tx_attr;
            let attributes = &*(*info).domain_attr;
            let in_flight = transmit.size.clamp(1, MAX_WRITES_IN_FLIGHT);
            Ok(Self {
                ep,
                registered: Vec::new(),
                av,
                cq,
                domain,
                _fabric: fabric,
                contexts: (0..in_flight).map(|_| UnsafeCell::default()).collect(),
                tags: vec![0; in_flight],
                free_contexts: (0..in_flight).collect(),
                library,
                can_sleep,
                has_virtual_addresses: attributes.mr_mode & abi::MR_VIRT_ADDR != 0,
                key_mask: u64::MAX >> (64 - 8 * attributes.mr_key_size.clamp(1, 8)),
                max_spans: transmit.rma_iov_limit.max(1),
                _nic: nic,
            })
        }
    }

    pub fn address(&self) -> Result<Vec<u8>> {
        let mut address = vec![0; MAX_ADDRESS_BYTES];
        let mut length = address.len();
        // SAFETY: the endpoint is open, and `length` is the buffer's.
        let status = unsafe {
            ((*(*self.ep.0).rest.cm).getname)(self.ep.fid(), address.as_mut_ptr(), &mut length)
        };
        address.truncate(length);
        self.library.check(status, "name the endpoint").map(|()| address)
    }

    pub fn add_peer(&mut self, address: &[u8]) -> Result<Peer> {
        ensure!(address.len() <= MAX_ADDRESS_BYTES, "its address is too long");
        let mut padded = [0; MAX_ADDRESS_BYTES + 1];
        padded[..address.len()].copy_from_slice(address);
        let mut peer = 0;
        // SAFETY: the buffer is longer than any provider's address, and ends in a zero.
        let added = unsafe {
            ((*(*self.av.0).rest).insert)(self.av.0, padded.as_ptr(), 1, &mut peer, 0, null_mut())
        };
        ensure!(added == 1, "libfabric does not take its address");
        Ok(Peer(peer))
    }

    /// Also returns the memory's key. Where we choose the key it is random, since it alone keeps
    /// strangers out.
    fn register(&mut self, memory: &Memory, access: u64) -> Result<(Registration, u64)> {
        let key = u64::from_le_bytes(Hex::random()?.0) & self.key_mask;
        let start = memory.address() as *mut _;
        let length = memory.length();
        let domain = &self.domain;
        // SAFETY: the domain is open, and we keep the memory alive for as long as it is registered.
        let (region, key) = unsafe {
            let reg = (*(*domain.0).rest.mr).reg;
            let region = Owned::open("register memory (is `ulimit -l` too low?)", |out| {
                reg(domain.fid(), start, length, access, 0, key, 0, out, null_mut())
            })?;
            let key = (*region.0).rest.key;
            (region, key)
        };
        self.registered.push((region, memory.clone()));
        Ok((Registration(self.registered.len() - 1), key))
    }

    pub fn register_source(&mut self, memory: &Memory) -> Result<Registration> {
        Ok(self.register(memory, abi::WRITE)?.0)
    }

    /// Lets peers write to this memory.
    pub fn expose(&mut self, memory: &Memory) -> Result<Region> {
        if memory.length() == 0 {
            return Ok(Region::default());
        }
        let (_, key) = self.register(memory, abi::REMOTE_WRITE)?;
        Ok(Region(if self.has_virtual_addresses { memory.address() as u64 } else { 0 }, key))
    }

    /// Exposes every tensor of every buffer, or none.
    pub fn expose_all(&mut self, buffers: &[Vec<Memory>]) -> Result<Vec<Vec<Region>>> {
        let before = self.registered.len();
        let expose = |buffer: &Vec<Memory>| buffer.iter().map(|one| self.expose(one)).collect();
        let regions: Result<_> = buffers.iter().map(expose).collect();
        regions.inspect_err(|_| self.registered.truncate(before))
    }

    /// Starts to write `bytes` of the source to `spans`. Returns false if it must be tried again.
    pub fn write(
        &mut self,
        (Registration(source), bytes): (Registration, Range<usize>),
        (Peer(peer), spans): (Peer, &[Span]),
        immediate: Option<u32>,
        tag: usize,
    ) -> Result<bool> {
        let Some(&context) = self.free_contexts.last() else { return Ok(false) };
        let (region, memory) = self.registered.get(source).context("unregistered memory")?;
        let memory = memory.part(bytes)?;
        let flags =
            abi::COMPLETION | abi::DELIVERY_COMPLETE | immediate.map_or(0, |_| abi::REMOTE_CQ_DATA);
        // SAFETY: the bytes lie in registered memory, and the context is unused; both outlive the
        // endpoint. The provider copies the rest of the message before it returns.
        let status = unsafe {
            let mut descriptor = (*region.0).rest.descriptor;
            let message = abi::RmaMessage {
                iov: &abi::Iovec { address: memory.address(), length: memory.length() },
                descriptors: &mut descriptor,
                iov_count: 1,
                peer,
                rma_iov: spans.as_ptr(),
                rma_iov_count: spans.len(),
                context: self.contexts[context].get().cast(),
                data: immediate.unwrap_or(0).into(),
            };
            ((*(*self.ep.0).rest.rma).writemsg)(self.ep.0, &message, flags)
        };
        if status == abi::EAGAIN {
            return Ok(false);
        }
        self.library.check(status as c_int, "write")?;
        self.free_contexts.pop();
        self.tags[context] = tag;
        Ok(true)
    }

    /// Makes progress, which on `tcp` and `shm` is what moves the bytes, and adds what has completed
    /// to `completions`. Waits for up to `max_wait` if nothing has.
    pub fn poll(&mut self, max_wait: Duration, completions: &mut Vec<Completion>) -> Result<()> {
        let mut entries = [abi::CqEntry::default(); ENTRIES_PER_POLL];
        let cq = self.cq.0;
        let milliseconds = max_wait.as_millis() as c_int;
        let sleeps = self.can_sleep && milliseconds > 0;
        // SAFETY: the queue is open, with the format of these entries.
        let status = unsafe {
            let ops = &*(*cq).rest;
            let room = entries.as_mut_ptr();
            match sleeps {
                true => (ops.sread)(cq, room, ENTRIES_PER_POLL, null_mut(), milliseconds),
                false => (ops.read)(cq, room, ENTRIES_PER_POLL),
            }
        };
        match status {
            1.. => {
                for entry in entries.iter().take(status as usize) {
                    completions.push(match entry.flags & abi::REMOTE_WRITE {
                        0 => Completion::Delivered(
                            self.release(entry).context("a stray completion")?,
                        ),
                        _ => Completion::Landed(entry.data as u32),
                    });
                }
            }
            abi::EAVAIL => {
                let mut failure = abi::CqError::default();
                // SAFETY: the queue is open, and the entry is larger than any version's.
                if unsafe { ((*(*cq).rest).readerr)(cq, &mut failure, 0) } > 0 {
                    let cause = self.library.describe(failure.error);
                    completions.push(Completion::Failed(self.release(&failure.entry), cause));
                }
            }
            0 | abi::EAGAIN | abi::ETIMEDOUT | abi::EINTR if sleeps => {}
            0 | abi::EAGAIN => std::thread::sleep(max_wait.min(PAUSE)),
            _ => bail!("libfabric cannot poll: {}", self.library.describe(status as c_int)),
        }
        Ok(())
    }

    /// Frees the entry's context, and returns its write's tag.
    fn release(&mut self, entry: &abi::CqEntry) -> Option<usize> {
        let offset = entry.context.checked_sub(self.contexts.as_ptr() as usize)?;
        let context = offset / size_of::<abi::Context>();
        let tag = *self.tags.get(context)?;
        self.free_contexts.push(context);
        Some(tag)
    }
}
