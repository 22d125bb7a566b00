//! How a node resolves names. systemd-resolved sends the cluster's names through the [`standby`] to
//! the head, and all others to the site's DNS servers, or the same way if the site has none.

pub mod hosts;
pub mod standby;
