//! The head's servers. They turn packets and requests into calls of the layers below.

pub mod api;
pub mod boot;
mod caller;
pub mod dhcp;
pub mod dns;
pub mod http;
pub mod listeners;
pub mod log_lines;
pub mod log_listener;
pub mod node;
pub mod ntp;
pub mod tftp;
pub mod web;
