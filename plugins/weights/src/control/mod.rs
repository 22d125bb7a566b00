//! All that is not weights: a star of TCP connections around a coordinator in sender 0.

pub mod coordinator;
mod host;
pub mod link;
mod member;
pub mod messages;

pub(crate) use member::{Member, out_of_turn};
