//! How a node resolves names. systemd-resolved sends the cluster's names through the [`standby`] to
//! the head, and all others to the DNS servers of the lease.

pub mod hosts;
pub mod standby;
