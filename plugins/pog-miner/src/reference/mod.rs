//! The protocol of neuralinternet/compute-subnet 1.8.3, for compatibility. It is unsound: the node
//! reports its own times, and its matrices have a shortcut. So whatever passes is *unverified*.

pub mod matrices;
mod merkle;
mod modes;
mod pickle;
mod responses;
#[cfg(test)]
mod tests;
mod text;
mod verifier;
mod verify_command;

pub use modes::{ModeOptions, run};
pub use verify_command::{VerifyOptions, verify};
