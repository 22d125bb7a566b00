//! The head's side of peer delivery: which node holds which blob, and who fetches from whom.
//!
//! None of this is stored. Nodes repeat all that matters, so a restarted head soon knows it again.

mod tracker;
mod trees;

use parking_lot::Mutex;
pub use tracker::{CallingPeer, Location, Tracker};
use trees::TreeCache;

#[derive(Default)]
pub struct Peers {
    pub tracker: Mutex<Tracker>,
    pub trees: TreeCache,
}
