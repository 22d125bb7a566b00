//! The names of the head and its nodes.

mod table;

use std::sync::Arc;

use rigboot_formats::Name;
pub use table::{NameTable, NamedNode};
use tokio::sync::watch;

pub struct Names {
    pub of_head: Vec<Name>,
    /// There is no table until the head has read all nodes once.
    table: watch::Sender<Option<Arc<NameTable>>>,
}

/// Returns `head`, and the first label of the machine's host name, which Slurm calls it by.
pub fn head_names() -> Vec<Name> {
    let host = nix::unistd::gethostname().unwrap_or_default();
    let host = host.to_str().and_then(|host| host.split('.').next());
    let own = host.filter(|host| !["head", "localhost"].contains(&&*host.to_lowercase()));
    ["head"].into_iter().chain(own).filter_map(|name| name.parse().ok()).collect()
}

impl Names {
    pub fn new(of_head: Vec<Name>) -> Self {
        Self { of_head, table: watch::Sender::new(None) }
    }

    /// Waits for the first table, so that a head that has just started denies no name.
    pub async fn table(&self) -> Arc<NameTable> {
        let mut tables = self.table.subscribe();
        let first = tables.wait_for(Option::is_some).await;
        first.ok().and_then(|table| table.clone()).unwrap_or_default()
    }

    pub fn replace(&self, table: Arc<NameTable>) {
        self.table.send_replace(Some(table));
    }
}
