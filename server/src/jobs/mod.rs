//! The head's part in jobs: who may take them, their files, and what nodes have earned.

mod leave;
mod munge;
mod reputation;
mod roll;
mod runs;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use leave::Leaves;
pub use leave::Purpose;
pub use reputation::Conduct;
use rigboot_formats::Mac;
use rigboot_spool::Spool;
use rigboot_spool::cluster::{self, Member};
pub use roll::keep_roll;
pub use runs::routes;

use crate::{Head, unix_ms};

pub struct Jobs {
    pub spool: Spool,
    munge_key_path: PathBuf,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    members: Vec<Member>,
    leaves: Leaves,
    conduct: HashMap<Mac, Conduct>,
}

impl Jobs {
    pub fn new(data: &Path) -> Self {
        let (spool, munge_key_path) = (Spool::in_data_dir(data), cluster::munge_key_path(data));
        // Before the first proof or rollout can ask.
        let mut state = State::default();
        (state.leaves.report, state.leaves.head_started_ms) = (spool.slurm_report(), unix_ms());
        Self { spool, munge_key_path, state: state.into() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn members(&self) -> Vec<Member> {
        self.state().members.clone()
    }

    /// The wrong result for which a node gets no jobs.
    pub fn charge_against(&self, mac: Mac) -> Option<String> {
        self.state().conduct.get(&mac)?.charge.clone()
    }

    pub fn end_leave(&self, mac: Mac, purpose: Purpose) {
        self.state().leaves.end(mac, purpose);
    }
}

impl Head {
    /// Whether no Slurm job runs on the node, and none will start for as long as this is asked again
    /// and again. Unless the caller `insists`, a busy node goes on taking jobs.
    pub fn take_leave(&self, mac: Mac, purpose: Purpose, insists: bool) -> bool {
        let name = self.config().nodes.name_of(mac);
        self.jobs.state().leaves.ask((mac, &name), purpose, insists, unix_ms())
    }
}
