//! The head's services that need root. Each follows the files that `rigboot serve` writes to
//! `services/`, and none can see `state/`.

pub mod accounts;
pub mod daemon;
pub mod gateway;
pub mod hosts;
pub mod login;
pub mod nfs;
