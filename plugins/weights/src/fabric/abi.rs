//! The parts of libfabric's ABI that we use. Its headers' functions are inline calls through these
//! tables. Its structures only ever grow at the end, so those that it allocates are cut short here.
//!
//! A test compares every declaration here with libfabric's headers.

#[cfg(test)]
mod tests;

use std::ffi::{c_char, c_int, c_void};

/// We ask for version 1.11. Later libraries keep to the interface of the version that is asked for.
pub const VERSION: u32 = 1 << 16 | 11;

pub const RMA: u64 = 1 << 2;
pub const WRITE: u64 = 1 << 9;
pub const RECV: u64 = 1 << 10;
pub const TRANSMIT: u64 = 1 << 11;
pub const REMOTE_WRITE: u64 = 1 << 13;
pub const REMOTE_CQ_DATA: u64 = 1 << 17;
pub const COMPLETION: u64 = 1 << 24;
pub const DELIVERY_COMPLETE: u64 = 1 << 28;
pub const SOURCE: u64 = 1 << 57;

pub const ORDER_WAW: u64 = 1 << 4;

pub const MODE_CONTEXT2: u64 = 1 << 52;
pub const MODE_CONTEXT: u64 = 1 << 59;

pub const MR_LOCAL: c_int = 1 << 2;
pub const MR_VIRT_ADDR: c_int = 1 << 4;
pub const MR_ALLOCATED: c_int = 1 << 5;
pub const MR_PROV_KEY: c_int = 1 << 6;

pub const SOCKADDR_IN: u32 = 2;
pub const EP_RDM: c_int = 3;
pub const THREAD_DOMAIN: c_int = 3;
pub const AV_TABLE: c_int = 2;
pub const CQ_FORMAT_DATA: c_int = 3;
pub const WAIT_NONE: c_int = 0;
pub const WAIT_FD: c_int = 3;
pub const ENABLE: c_int = 6;

pub const EINTR: isize = -4;
pub const EAGAIN: isize = -11;
pub const ETIMEDOUT: isize = -110;
pub const EAVAIL: isize = -259;

type Opaque = *mut c_void;

#[repr(C)]
pub struct Info {
    pub next: *mut Info,
    pub caps: u64,
    pub mode: u64,
    pub addr_format: u32,
    pub src_addrlen: usize,
    _dest_addrlen: usize,
    pub src_addr: Opaque,
    _dest_addr_and_handle: [Opaque; 2],
    pub tx_attr: *mut TxAttr,
    _rx_attr: Opaque,
    pub ep_attr: *mut EpAttr,
    pub domain_attr: *mut DomainAttr,
    pub fabric_attr: *mut FabricAttr,
}

#[repr(C)]
pub struct TxAttr {
    _caps_and_mode: [u64; 2],
    pub op_flags: u64,
    pub msg_order: u64,
    _comp_order: u64,
    _inject_size: usize,
    pub size: usize,
    _iov_limit: usize,
    pub rma_iov_limit: usize,
}

#[repr(C)]
pub struct EpAttr {
    pub kind: c_int,
}

#[repr(C)]
pub struct DomainAttr {
    _domain: Opaque,
    pub name: *mut c_char,
    pub threading: c_int,
    _progress_and_management: [c_int; 3],
    _av_type: c_int,
    pub mr_mode: c_int,
    pub mr_key_size: usize,
    pub cq_data_size: usize,
}

#[repr(C)]
pub struct FabricAttr {
    _fabric: Opaque,
    _name: *mut c_char,
    pub prov_name: *mut c_char,
}

/// Every object starts with this structure.
#[repr(C)]
pub struct Fid {
    _class: usize,
    _context: Opaque,
    pub ops: *const FidOps,
}

#[repr(C)]
pub struct FidOps {
    _size: usize,
    pub close: unsafe extern "C" fn(*mut Fid) -> c_int,
    pub bind: unsafe extern "C" fn(*mut Fid, *mut Fid, u64) -> c_int,
    pub control: unsafe extern "C" fn(*mut Fid, c_int, Opaque) -> c_int,
}

/// An object's common start, followed by its own fields, which are mostly tables of functions.
#[repr(C)]
pub struct Object<T> {
    pub fid: Fid,
    pub rest: T,
}

pub type Fabric = Object<*const FabricOps>;
pub type Domain = Object<DomainTables>;
pub type Av = Object<*const AvOps>;
pub type Cq = Object<*const CqOps>;
pub type Ep = Object<EpTables>;
pub type Mr = Object<MrFields>;

type Open<Parent, Attr, Child> =
    unsafe extern "C" fn(*mut Parent, *mut Attr, *mut *mut Child, Opaque) -> c_int;

#[repr(C)]
pub struct FabricOps {
    _size: usize,
    pub domain: Open<Fabric, Info, Domain>,
}

#[repr(C)]
pub struct DomainTables {
    pub ops: *const DomainOps,
    pub mr: *const MrOps,
}

#[repr(C)]
pub struct DomainOps {
    _size: usize,
    pub av_open: Open<Domain, AvAttr, Av>,
    pub cq_open: Open<Domain, CqAttr, Cq>,
    pub endpoint: Open<Domain, Info, Ep>,
}

#[repr(C)]
pub struct MrOps {
    _size: usize,
    /// The arguments are domain, buffer, length, access, offset, requested key, flags, result and
    /// context.
    pub reg: unsafe extern "C" fn(
        *mut Fid,
        Opaque,
        usize,
        u64,
        u64,
        u64,
        u64,
        *mut *mut Mr,
        Opaque,
    ) -> c_int,
}

#[repr(C)]
pub struct MrFields {
    pub descriptor: Opaque,
    pub key: u64,
}

#[repr(C)]
#[derive(Default)]
pub struct AvAttr {
    pub kind: c_int,
    pub rx_ctx_bits: c_int,
    pub count: usize,
    pub unused: [usize; 4],
}

#[repr(C)]
pub struct AvOps {
    _size: usize,
    pub insert: unsafe extern "C" fn(*mut Av, *const u8, usize, *mut u64, u64, Opaque) -> c_int,
}

#[repr(C)]
#[derive(Default)]
pub struct CqAttr {
    pub size: usize,
    pub flags: u64,
    pub format: c_int,
    pub wait_obj: c_int,
    pub unused: [usize; 2],
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct CqEntry {
    pub context: usize,
    pub flags: u64,
    _length: usize,
    _buffer: usize,
    pub data: u64,
}

#[repr(C)]
#[derive(Default)]
pub struct CqError {
    pub entry: CqEntry,
    _tag_and_overflow: [u64; 2],
    pub error: c_int,
    _provider_error: c_int,
    /// This leaves room for the fields of later versions.
    _rest: [usize; 8],
}

#[repr(C)]
pub struct CqOps {
    _size: usize,
    pub read: unsafe extern "C" fn(*mut Cq, *mut CqEntry, usize) -> isize,
    _readfrom: Opaque,
    pub readerr: unsafe extern "C" fn(*mut Cq, *mut CqError, u64) -> isize,
    pub sread: unsafe extern "C" fn(*mut Cq, *mut CqEntry, usize, Opaque, c_int) -> isize,
}

#[repr(C)]
pub struct EpTables {
    _ops: Opaque,
    pub cm: *const CmOps,
    _msg: Opaque,
    pub rma: *const RmaOps,
}

#[repr(C)]
pub struct CmOps {
    _size: usize,
    _setname: Opaque,
    pub getname: unsafe extern "C" fn(*mut Fid, *mut u8, *mut usize) -> c_int,
}

#[repr(C)]
pub struct RmaOps {
    _size: usize,
    _reads_and_plain_writes: [Opaque; 5],
    pub writemsg: unsafe extern "C" fn(*mut Ep, *const RmaMessage, u64) -> isize,
}

#[repr(C)]
pub struct Iovec {
    pub address: usize,
    pub length: usize,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct RmaIov {
    pub address: u64,
    pub length: usize,
    pub key: u64,
}

#[repr(C)]
pub struct RmaMessage {
    pub iov: *const Iovec,
    pub descriptors: *mut Opaque,
    pub iov_count: usize,
    pub peer: u64,
    pub rma_iov: *const RmaIov,
    pub rma_iov_count: usize,
    pub context: Opaque,
    pub data: u64,
}

/// The provider's scratch space for one operation, until that completes.
pub type Context = [usize; 8];
