//! Moves model weights from one set of ranks to another, for `rigboot-weights` and its Python package.
//!
//! Each side describes its tensors with a [`layout`]. The [`schedule`] is computed once from both.
//! For each version a [`sender`] then [`stage`]s its batches and writes them through the [`fabric`]
//! into a [`receiver`]'s memory, between two barriers that [`control`] keeps.

pub mod area;
pub mod background;
pub mod checkpoint;
mod command;
pub mod control;
pub mod convert;
pub mod fabric;
pub mod launch;
pub mod layout;
pub mod memory;
mod pipeline;
pub mod rank;
pub mod receiver;
pub mod schedule;
pub mod sender;
pub mod stage;
pub mod tensor;

pub use command::{main, usage};
