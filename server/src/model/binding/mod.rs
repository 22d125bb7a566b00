//! Which machine a node's MAC belongs to, and whether a machine that registers is that one.
//!
//! The binding of a node that is neither listed nor approved follows whichever machine registered
//! last. So a running node is already bound at the moment when the operator lists or approves it.

#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use rigboot_api::IdentityKind;
use rigboot_formats::Name;
use serde::{Deserialize, Serialize};

use super::fingerprint::Fingerprint;
use super::serials::SerialHash;

/// The serial numbers of one batch lie close together, so a neighbour could try them all.
const MAX_WRONG_GUESSES: u32 = 10;
/// After those, one more try is judged in this time. So a forger that goes away locks nobody out.
const GUESS_PERIOD_MS: u64 = 15 * 60 * 1000;

/// This is `None` for an image that is too old to show anything.
pub type Shown = Option<Fingerprint>;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Binding {
    bound: Shown,
    /// The machine that holds the node's token showed this.
    admitted: Shown,
    /// This is the last machine that was refused since then.
    refused: Option<RefusedMachine>,
    /// This many different sets of serial numbers were refused since then.
    wrong_guesses: u32,
    last_guess_ms: u64,
    /// The machine that holds the token could not be told from a forger, and got a stand-in key.
    has_stand_in_key: bool,
    /// Any machine could fetch the host key before the node was bound, so it must be replaced.
    needs_new_key: bool,
    /// The operator lets the node have secrets even if it has nothing to show.
    mac_suffices: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct RefusedMachine {
    shown: Shown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    SameMachine,
    /// The machine may boot, but must not get the host key that another one had.
    OtherMachine,
    /// The head has given the machine an image that can show nothing, as in a rollback. It may
    /// boot, but gets neither secrets nor the node's host key.
    Unidentified,
    Refused(Mismatch),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mismatch {
    OldBoot,
    NoTpm,
    OtherTpm,
    OtherSerials,
    OtherPort,
    TooManyGuesses,
}

impl Mismatch {
    /// The refused machine reads this too, so it names nothing that was bound.
    pub fn explain(self, node: &Name) -> String {
        let (cause, condition) = match self {
            Self::OldBoot => return "the node has registered a later boot than this one".into(),
            Self::NoTpm => (
                "this MAC is bound to a TPM, and the machine shows none",
                "switch its TPM on in the firmware; or, to do without",
            ),
            Self::OtherTpm => ("this MAC is bound to another TPM", "if you changed the hardware"),
            Self::OtherSerials => {
                ("this MAC is bound to other serial numbers", "if you changed the hardware")
            }
            Self::OtherPort => (
                "this MAC is bound to a switch port that option 82 did not name",
                "if you changed the cable or the switch",
            ),
            Self::TooManyGuesses => (
                "too many different machines have claimed this MAC",
                "stop the forger and wait 15 minutes; or, once the real machine is the one that asks",
            ),
        };
        format!("{cause}; {condition}, run `rigboot node approve {node}`")
    }
}

impl Binding {
    pub fn kind(&self) -> IdentityKind {
        match &self.bound {
            None => IdentityKind::Unbound,
            Some(bound) if bound.endorsement_key.is_some() => IdentityKind::Tpm,
            Some(bound) if bound.has_enough_serials() => IdentityKind::Serials,
            Some(_) if self.mac_suffices => IdentityKind::Mac,
            Some(_) => IdentityKind::Nothing,
        }
    }

    /// A node that may boot from several NICs has no one switch port.
    pub fn forget_ports(&mut self) {
        self.bound.iter_mut().for_each(|bound| bound.ports.clear());
    }

    pub fn includes_port(&self) -> bool {
        matches!(self.kind(), IdentityKind::Serials | IdentityKind::Mac)
            && self.bound.as_ref().is_some_and(|bound| !bound.ports.is_empty())
    }

    /// Says whether the node is bound to something that an old image cannot show.
    fn needs_evidence(&self) -> bool {
        matches!(self.kind(), IdentityKind::Tpm | IdentityKind::Serials) || self.includes_port()
    }

    pub fn is_unidentified(&self) -> bool {
        self.has_stand_in_key && self.needs_evidence()
    }

    pub fn has_stand_in_key(&self) -> bool {
        self.has_stand_in_key
    }

    pub fn serials(&self) -> impl Iterator<Item = SerialHash> {
        self.bound.iter().flat_map(Fingerprint::serials)
    }

    /// Judges a registration. The `common` serial numbers are on too many machines to mean anything.
    pub fn admit(
        &mut self,
        mut shown: Shown,
        common: &BTreeSet<SerialHash>,
        is_known: bool,
        now_ms: u64,
    ) -> Admission {
        if shown.is_none() && self.needs_evidence() {
            (self.admitted, self.refused, self.has_stand_in_key) = (None, None, true);
            return Admission::Unidentified;
        }
        let kind_before = self.kind();
        for fingerprint in self.bound.iter_mut().chain(&mut shown) {
            fingerprint.ignore_serials(common);
        }
        let mut is_same = self.kind() == kind_before && !self.needs_new_key;
        if !is_known || self.bound.is_none() {
            is_same &= self.bound.iter().zip(&shown).all(|(bound, shown)| resembles(bound, shown));
            self.bind(shown.clone());
        } else if let Some(mismatch) = self.mismatch(shown.as_ref(), now_ms) {
            let machine = Some(RefusedMachine { shown });
            if mismatch == Mismatch::OtherSerials
                && (self.refused != machine || self.wrong_guesses >= MAX_WRONG_GUESSES)
            {
                self.wrong_guesses = self.wrong_guesses.saturating_add(1);
                self.last_guess_ms = now_ms;
            }
            self.refused = machine;
            return Admission::Refused(mismatch);
        } else {
            self.follow_changed_parts(shown.as_ref());
        }
        self.admitted = shown;
        self.refused = None;
        self.wrong_guesses = 0;
        (self.has_stand_in_key, self.needs_new_key) = (false, false);
        if is_same { Admission::SameMachine } else { Admission::OtherMachine }
    }

    /// Binds the node to the machine that is running, or else to the one that asked last. A gap
    /// in which any machine could bind would last until the node's next boot, so there is none.
    pub fn approve(&mut self, is_running: bool, mac_suffices: bool) {
        let kind_before = self.kind();
        // Trusting the MACs of a whole group must not hand a bound node to a refused machine.
        if mac_suffices && !matches!(kind_before, IdentityKind::Nothing | IdentityKind::Unbound) {
            return;
        }
        let waiting = self.refused.take().filter(|_| !is_running);
        self.mac_suffices = mac_suffices;
        self.wrong_guesses = 0;
        if let Some(machine) = waiting {
            self.admitted = machine.shown;
        }
        self.bind(self.admitted.clone());
        self.needs_new_key |= matches!(kind_before, IdentityKind::Nothing | IdentityKind::Mac)
            && matches!(self.kind(), IdentityKind::Tpm | IdentityKind::Serials);
    }

    fn bind(&mut self, shown: Shown) {
        self.mac_suffices &= shown.as_ref().is_none_or(Fingerprint::tells_nothing);
        self.bound = shown;
    }

    fn mismatch(&self, shown: Option<&Fingerprint>, now_ms: u64) -> Option<Mismatch> {
        let (bound, shown) = self.bound.as_ref().zip(shown)?;
        let kind = self.kind();
        let must_wait = self.wrong_guesses >= MAX_WRONG_GUESSES
            && now_ms.abs_diff(self.last_guess_ms) < GUESS_PERIOD_MS;
        match kind {
            IdentityKind::Tpm if shown.endorsement_key.is_none() => Some(Mismatch::NoTpm),
            IdentityKind::Tpm if shown.endorsement_key != bound.endorsement_key => {
                Some(Mismatch::OtherTpm)
            }
            IdentityKind::Serials if must_wait => Some(Mismatch::TooManyGuesses),
            // The port comes first, so that a forger on another port learns nothing from guessing.
            _ if self.includes_port() && !bound.has_port_in(shown) => Some(Mismatch::OtherPort),
            IdentityKind::Serials if !bound.has_serials_in(shown) => Some(Mismatch::OtherSerials),
            _ => None,
        }
    }

    /// Parts that are replaced one by one thus never add up to another machine. A TPM that appears
    /// is not taken up, since the firmware may switch it off again.
    fn follow_changed_parts(&mut self, shown: Option<&Fingerprint>) {
        if self.kind() == IdentityKind::Serials
            && let Some((bound, shown)) = self.bound.as_mut().zip(shown)
            && shown.has_enough_serials()
        {
            bound.board.clone_from(&shown.board);
            bound.parts.clone_from(&shown.parts);
        }
    }
}

/// This lenient test is for a node without secrets, which has only its host key to lose.
fn resembles(bound: &Fingerprint, shown: &Fingerprint) -> bool {
    (bound.endorsement_key.is_some() && bound.endorsement_key == shown.endorsement_key)
        || bound.has_serials_in(shown)
        || (bound.tells_nothing() && shown.tells_nothing())
}
