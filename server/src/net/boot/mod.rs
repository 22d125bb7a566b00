//! `/boot/v1`: what firmware and stage 1 fetch over plain HTTP. None of it is secret.

mod admission;
pub mod files;
pub mod loaders;
pub mod paths;
pub mod peers;
pub mod progress;
mod script;
pub mod sender;
