//! `/node/v1`: what a node asks of the head over TLS.

pub mod link;
mod link_limits;
pub mod registered;
pub mod registration;
mod reports;
pub mod runs;
mod token;
mod tpm_challenge;
pub mod volumes;
