//! Moves model weights from one set of ranks to another, for `rigboot-weights` and its Python package.
//!
//! Each side describes its tensors with a [`layout`]. The [`schedule`] is computed once from both.
//! For each version the senders' [`copies`] are compared. A [`sender`] then [`stage`]s its batches,
//! [`seal`]s them, and writes them through the [`fabric`] to a [`receiver`], whose [`inbox`] checks
//! them. All that happens between two barriers that [`control`] keeps. Each rank's
//! [`transport`] is chosen when it joins.

pub mod area;
mod arrival;
pub mod background;
pub mod checkpoint;
mod command;
pub mod control;
pub mod convert;
pub mod copies;
pub mod fabric;
pub mod inbox;
pub mod launch;
pub mod layout;
pub mod memory;
mod pipeline;
pub mod rank;
pub mod receiver;
pub mod schedule;
pub mod seal;
pub mod sender;
pub mod stage;
pub mod tensor;
mod threads;
pub mod transport;

pub use command::{main, usage};
