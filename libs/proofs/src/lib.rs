//! Challenges, commitments and verifiers. Nothing here does I/O: callers pass in time and
//! randomness.

pub mod pog;
pub mod tree;
