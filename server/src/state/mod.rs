//! What the head knows: each part holds one kind of fact, and keeps it in step with the database.

pub mod accounts;
pub mod blob_checks;
mod blob_maps;
pub mod boots;
pub mod changes;
pub mod drains;
pub mod event_log;
pub mod faults;
pub mod groups;
pub mod integrity;
pub mod keys;
pub mod leases;
pub mod links;
pub mod live_config;
pub mod logs;
pub mod names;
pub mod nodes;
pub mod optional_ports;
pub mod peers;
pub mod releases;
pub mod removal;
pub mod reputation;
pub mod secrets;
pub mod volumes;
