//! Delivery from node to node, over plain HTTP ranges.
//!
//! A node's fetch puts verified pieces on its [`Shelf`], and its [`Relay`] passes them on as they
//! come. The two share nothing but that directory, so the relay can be a process of its own: it
//! outlasts each stage of the init, and has no rights.

mod fetch;
mod keeper;
mod relay;
mod shelf;
#[cfg(test)]
mod tests;
mod transfer;
mod tree;

pub use fetch::{Fetcher, Origins, Setback};
pub use relay::{Relay, UploadLimit};
pub use shelf::Shelf;
pub use transfer::{Finding, examine};
pub use tree::Tree;
