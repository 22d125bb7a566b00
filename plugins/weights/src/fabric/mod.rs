//! One-sided writes through libfabric, which is loaded at run time: building needs none of it.

#![allow(unsafe_code)]

mod abi;
mod endpoint;
mod library;
mod provider;

pub use endpoint::{Completion, Endpoint, Peer, Region, Registration, Span};
pub use provider::{Nic, Offer, Provider};
