//! Real programs, sockets, containers, firmware and kernels. These tests need root.

#![allow(clippy::unwrap_used)]

mod boots;
mod builders;
mod failed_boots;
mod protocols;
mod registration;
mod releases;
mod stand_in;
