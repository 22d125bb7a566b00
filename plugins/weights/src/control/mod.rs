//! The control plane: a star of TCP connections around a coordinator in sender 0.

mod client;
pub mod coordinator;
mod link;
pub mod messages;
pub mod noise;
mod server;

pub(crate) use client::{CoordinatorClient, out_of_turn};
