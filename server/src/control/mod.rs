//! What the head does on its own initiative. Background work is a [`task::Task`], which one driver
//! runs. Proofs are the exception: each agent's link drives the proof of its own node.

pub mod cards;
pub mod disk_space;
pub mod gateway;
pub mod integrity;
pub mod names;
pub mod power;
pub mod proofs;
pub mod rollout;
pub mod service_audit;
pub mod slurm;
pub mod task;
pub mod team;
pub mod upkeep;
pub mod webhook;
