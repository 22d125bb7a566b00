//! Compares our declarations with libfabric's headers, by way of a small C program.

use std::fs;
use std::mem::offset_of;
use std::process::Command;

use rigboot_formats::command::output_of;

use super::*;

const INCLUDES: &str = "#include <stddef.h>
#include <stdio.h>
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
";

/// Pairs each C expression with the value that our declarations give it.
#[derive(Default)]
struct Expectations {
    values: Vec<(String, i64)>,
    /// The Rust names of the constants and structures that are covered.
    covered: Vec<&'static str>,
}

/// How the size of our structure must relate to the size of libfabric's.
#[derive(Clone, Copy)]
enum Extent {
    /// We allocate the structure, or other fields follow it.
    Whole,
    /// libfabric allocates the structure, and we declare only its first fields.
    Prefix,
    /// We allocate the structure with room for the fields of later versions.
    Padded,
    /// We declare the first fields that follow an object's [`Fid`].
    AfterFid,
}

impl Expectations {
    fn value(&mut self, expression: String, ours: usize) {
        self.values.push((expression, ours as i64));
    }

    fn size(&mut self, c_type: &str, extent: Extent, ours: usize) {
        let (relation, ours) = match extent {
            Extent::Whole => ("==", ours),
            Extent::Prefix => (">=", ours),
            Extent::Padded => ("<=", ours),
            Extent::AfterFid => (">=", size_of::<Fid>() + ours),
        };
        self.value(format!("sizeof(struct {c_type}) {relation} {ours}"), 1);
    }

    /// One field of ours may stand for several in C, written `first..last`. With `first..`, ours
    /// stands for all the rest, and has no size to compare.
    fn field(&mut self, c_type: &str, c_fields: &str, offset: usize, size: usize) {
        let (first, last) = c_fields.split_once("..").unwrap_or((c_fields, c_fields));
        let offset_of = |field| format!("offsetof(struct {c_type}, {field})");
        self.value(offset_of(first), offset);
        if !last.is_empty() {
            let last_size = format!("sizeof(((struct {c_type} *)0)->{last})");
            self.value(format!("{} + {last_size} - {}", offset_of(last), offset_of(first)), size);
        }
    }
}

fn size_of_field<S, F>(_: fn(&S) -> &F) -> usize {
    size_of::<F>()
}

macro_rules! constants {
    ($all:ident; $($name:ident = $c:literal,)*) => {$(
        $all.covered.push(stringify!($name));
        $all.values.push(($c.into(), $name as i64));
    )*};
}

macro_rules! structures {
    ($all:ident; $($name:ident = $extent:ident $c:literal { $($field:ident: $c_fields:literal),* })*) => {$(
        // This pattern stops compiling if the structure has a field that is not listed.
        let _ = |$name { $($field: _),* }: $name| ();
        $all.covered.push(stringify!($name));
        $all.size($c, Extent::$extent, size_of::<$name>());
        let start = match Extent::$extent {
            Extent::AfterFid => offset_of!(Object<$name>, rest),
            _ => 0,
        };
        $(
            let size = size_of_field(|value: &$name| &value.$field);
            $all.field($c, $c_fields, start + offset_of!($name, $field), size);
        )*
    )*};
}

fn expectations() -> Expectations {
    let mut all = Expectations::default();
    constants! { all;
        VERSION = "FI_VERSION(1, 11)",
        RMA = "FI_RMA",
        WRITE = "FI_WRITE",
        RECV = "FI_RECV",
        TRANSMIT = "FI_TRANSMIT",
        REMOTE_WRITE = "FI_REMOTE_WRITE",
        REMOTE_CQ_DATA = "FI_REMOTE_CQ_DATA",
        COMPLETION = "FI_COMPLETION",
        DELIVERY_COMPLETE = "FI_DELIVERY_COMPLETE",
        SOURCE = "FI_SOURCE",
        ORDER_WAW = "FI_ORDER_WAW",
        MODE_CONTEXT2 = "FI_CONTEXT2",
        MODE_CONTEXT = "FI_CONTEXT",
        MR_LOCAL = "FI_MR_LOCAL",
        MR_VIRT_ADDR = "FI_MR_VIRT_ADDR",
        MR_ALLOCATED = "FI_MR_ALLOCATED",
        MR_PROV_KEY = "FI_MR_PROV_KEY",
        SOCKADDR_IN = "FI_SOCKADDR_IN",
        EP_RDM = "FI_EP_RDM",
        THREAD_DOMAIN = "FI_THREAD_DOMAIN",
        AV_TABLE = "FI_AV_TABLE",
        CQ_FORMAT_DATA = "FI_CQ_FORMAT_DATA",
        WAIT_NONE = "FI_WAIT_NONE",
        WAIT_FD = "FI_WAIT_FD",
        ENABLE = "FI_ENABLE",
        EINTR = "-FI_EINTR",
        EAGAIN = "-FI_EAGAIN",
        ETIMEDOUT = "-FI_ETIMEDOUT",
        EAVAIL = "-FI_EAVAIL",
    }
    structures! { all;
        Info = Prefix "fi_info" {
            next: "next", caps: "caps", mode: "mode", addr_format: "addr_format",
            src_addrlen: "src_addrlen", _dest_addrlen: "dest_addrlen", src_addr: "src_addr",
            _dest_addr_and_handle: "dest_addr..handle", tx_attr: "tx_attr", _rx_attr: "rx_attr",
            ep_attr: "ep_attr", domain_attr: "domain_attr", fabric_attr: "fabric_attr"
        }
        TxAttr = Prefix "fi_tx_attr" {
            _caps_and_mode: "caps..mode", op_flags: "op_flags", msg_order: "msg_order",
            _comp_order: "comp_order", _inject_size: "inject_size", size: "size",
            _iov_limit: "iov_limit", rma_iov_limit: "rma_iov_limit"
        }
        EpAttr = Prefix "fi_ep_attr" { kind: "type" }
        DomainAttr = Prefix "fi_domain_attr" {
            _domain: "domain", name: "name", threading: "threading",
            _progress_and_management: "control_progress..resource_mgmt", _av_type: "av_type",
            mr_mode: "mr_mode", mr_key_size: "mr_key_size", cq_data_size: "cq_data_size"
        }
        FabricAttr = Prefix "fi_fabric_attr" {
            _fabric: "fabric", _name: "name", prov_name: "prov_name"
        }
        Fid = Whole "fid" { _class: "fclass", _context: "context", ops: "ops" }
        FidOps = Prefix "fi_ops" { _size: "size", close: "close", bind: "bind", control: "control" }
        FabricOps = Prefix "fi_ops_fabric" { _size: "size", domain: "domain" }
        DomainTables = AfterFid "fid_domain" { ops: "ops", mr: "mr" }
        DomainOps = Prefix "fi_ops_domain" {
            _size: "size", av_open: "av_open", cq_open: "cq_open", endpoint: "endpoint"
        }
        MrOps = Prefix "fi_ops_mr" { _size: "size", reg: "reg" }
        MrFields = AfterFid "fid_mr" { descriptor: "mem_desc", key: "key" }
        AvAttr = Whole "fi_av_attr" {
            kind: "type", rx_ctx_bits: "rx_ctx_bits", count: "count", unused: "ep_per_node..flags"
        }
        AvOps = Prefix "fi_ops_av" { _size: "size", insert: "insert" }
        CqAttr = Whole "fi_cq_attr" {
            size: "size", flags: "flags", format: "format", wait_obj: "wait_obj",
            unused: "signaling_vector..wait_set"
        }
        CqEntry = Whole "fi_cq_data_entry" {
            context: "op_context", flags: "flags", _length: "len", _buffer: "buf", data: "data"
        }
        CqError = Padded "fi_cq_err_entry" {
            entry: "op_context..data", _tag_and_overflow: "tag..olen", error: "err",
            _provider_error: "prov_errno", _rest: "err_data.."
        }
        CqOps = Prefix "fi_ops_cq" {
            _size: "size", read: "read", _readfrom: "readfrom", readerr: "readerr", sread: "sread"
        }
        EpTables = AfterFid "fid_ep" { _ops: "ops", cm: "cm", _msg: "msg", rma: "rma" }
        CmOps = Prefix "fi_ops_cm" { _size: "size", _setname: "setname", getname: "getname" }
        RmaOps = Prefix "fi_ops_rma" {
            _size: "size", _reads_and_plain_writes: "read..writev", writemsg: "writemsg"
        }
        Iovec = Whole "iovec" { address: "iov_base", length: "iov_len" }
        RmaIov = Whole "fi_rma_iov" { address: "addr", length: "len", key: "key" }
        RmaMessage = Whole "fi_msg_rma" {
            iov: "msg_iov", descriptors: "desc", iov_count: "iov_count", peer: "addr",
            rma_iov: "rma_iov", rma_iov_count: "rma_iov_count", context: "context", data: "data"
        }
        Fabric = Prefix "fid_fabric" { fid: "fid", rest: "ops" }
        Domain = Prefix "fid_domain" { fid: "fid", rest: "ops..mr" }
        Av = Prefix "fid_av" { fid: "fid", rest: "ops" }
        Cq = Prefix "fid_cq" { fid: "fid", rest: "ops" }
        Ep = Prefix "fid_ep" { fid: "fid", rest: "ops..rma" }
        Mr = Prefix "fid_mr" { fid: "fid", rest: "mem_desc..key" }
    }
    // The last six lines above cover every use of the generic `Object`.
    all.covered.extend(["Object", "Context"]);
    all.size("fi_context2", Extent::Whole, size_of::<Context>());
    all
}

/// Compiles and runs a C program that prints the value of each expression.
fn evaluate_in_c<'a>(expressions: impl Iterator<Item = &'a String>) -> Vec<i64> {
    let print = |expression| format!("    printf(\"%lld\\n\", (long long)({expression}));\n");
    let body: String = expressions.map(print).collect();
    let directory = tempfile::tempdir().unwrap();
    let source = directory.path().join("layouts.c");
    let program = directory.path().join("layouts");
    fs::write(&source, format!("{INCLUDES}int main(void) {{\n{body}}}\n")).unwrap();
    output_of(Command::new("cc").arg(&source).arg("-o").arg(&program))
        .expect("this test needs a C compiler and libfabric-dev");
    let printed = output_of(&mut Command::new(&program)).unwrap();
    printed.lines().map(|line| line.parse().unwrap()).collect()
}

#[test]
#[ignore = "needs libfabric's headers; make test runs it"]
fn every_size_offset_and_constant_matches_the_libfabric_headers() {
    let expected = expectations().values;
    let found = evaluate_in_c(expected.iter().map(|(expression, _)| expression));
    assert_eq!(found.len(), expected.len());
    let mut mismatches = Vec::new();
    for ((expression, ours), theirs) in expected.iter().zip(found) {
        if *ours != theirs {
            mismatches.push(format!("{expression} is {theirs}, and we declare {ours}"));
        }
    }
    assert!(mismatches.is_empty(), "{}", mismatches.join("\n"));
}

#[test]
fn no_declaration_is_left_out_of_the_comparison() {
    let mut declared = Vec::from_iter(include_str!("../abi.rs").lines().filter_map(|line| {
        let (_, rest) = line.strip_prefix("pub ")?.split_once(' ')?;
        rest.split([' ', ':', '<']).next()
    }));
    let mut covered = expectations().covered;
    declared.sort_unstable();
    covered.sort_unstable();
    assert_eq!(declared, covered);
}
