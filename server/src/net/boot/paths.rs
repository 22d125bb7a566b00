//! The paths that only loaders use. Those that a node's init uses are in `rigboot_formats::wire`.

use std::fmt::Display;
use std::net::SocketAddrV4;

pub(super) const LOADERS: &str = "/boot/v1/loaders";

pub(super) fn script_path(dialect: &str, mac: &str) -> String {
    format!("/boot/v1/scripts/{dialect}/{mac}")
}

pub(super) fn loader_error_path(boot: impl Display, number: &str) -> String {
    format!("/boot/v1/boots/{boot}/loader-error/{number}")
}

/// `stage1` is the hash of the whole stage 1, and `nic` is iPXE's `busid` or `all`.
pub(super) fn stage1_path(stage1: impl Display, nic: &str) -> String {
    format!("/boot/v1/stage1/{stage1}/nic-{nic}")
}

pub fn ipxe_script_url(head: SocketAddrV4, mac: &str) -> String {
    format!("http://{head}{}", script_path("ipxe", mac))
}

pub fn loader_url(head: SocketAddrV4, name: &str) -> String {
    format!("http://{head}{LOADERS}/{name}")
}
