//! What a machine has shown of itself in one registration.

use std::collections::BTreeSet;

use rigboot_formats::wire::Evidence;
use rigboot_formats::{Hash, Mac};
use serde::{Deserialize, Serialize};

use super::serials::{self, SerialHash};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Fingerprint {
    /// This is the hash of a key that the machine's TPM has proved to hold.
    pub endorsement_key: Option<Hash>,
    pub board: BTreeSet<SerialHash>,
    pub parts: BTreeSet<SerialHash>,
    /// Option 82 named these switch ports. Redundant relays each name their own.
    pub ports: BTreeSet<String>,
}

impl Fingerprint {
    /// The caller must have checked the TPM's answer in `evidence`.
    pub fn new(evidence: &Evidence, mac: Mac, ports: BTreeSet<String>) -> Self {
        let [board, parts] = serials::usable(evidence, mac);
        let endorsement_key = evidence.tpm.map(|answer| Hash::of(&answer.endorsement_key.0));
        Self { endorsement_key, board, parts, ports }
    }

    pub fn serials(&self) -> impl Iterator<Item = SerialHash> {
        self.board.iter().chain(&self.parts).copied()
    }

    pub fn ignore_serials(&mut self, ignored: &BTreeSet<SerialHash>) {
        self.board = &self.board - ignored;
        self.parts = &self.parts - ignored;
    }

    /// A single part is not enough, since replacing it would lock the node out.
    pub fn has_enough_serials(&self) -> bool {
        !self.board.is_empty() || self.parts.len() >= 2
    }

    pub fn tells_nothing(&self) -> bool {
        self.endorsement_key.is_none() && !self.has_enough_serials()
    }

    /// Says whether `shown` has all of the board's numbers, or half of all numbers.
    pub fn has_serials_in(&self, shown: &Self) -> bool {
        let board = self.board.intersection(&shown.board).count();
        let parts = self.parts.intersection(&shown.parts).count();
        let has_whole_board = board > 0 && board == self.board.len();
        let has_half = 2 * (board + parts) >= self.serials().count();
        // One part alone may have been moved to a neighbour.
        let is_one_part_of_a_board = !self.board.is_empty() && board == 0 && parts < 2;
        self.has_enough_serials() && (has_whole_board || (has_half && !is_one_part_of_a_board))
    }

    pub fn has_port_in(&self, shown: &Self) -> bool {
        self.ports.is_empty() || !self.ports.is_disjoint(&shown.ports)
    }
}
