//! Which machine a node's MAC belongs to, and whether a machine that registers is that one.
//!
//! The binding of a node that is neither listed nor approved follows whichever machine registered
//! last. So a running node is already bound at the moment when the operator lists or approves it.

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

#[cfg(test)]
mod tests {
    use Admission::{OtherMachine, Refused, SameMachine, Unidentified};
    use Mismatch::{NoTpm, OtherPort, OtherSerials, OtherTpm, TooManyGuesses};
    use rigboot_formats::{Hash, Hex};

    use super::*;

    fn hashes(numbers: &[u8]) -> BTreeSet<SerialHash> {
        numbers.iter().map(|&number| Hex([number; 16])).collect()
    }

    fn machine(board: &[u8], parts: &[u8]) -> Fingerprint {
        Fingerprint { board: hashes(board), parts: hashes(parts), ..Fingerprint::default() }
    }

    fn with_tpm(key: u8, machine: Fingerprint) -> Fingerprint {
        Fingerprint { endorsement_key: Some(Hash::of(&[key])), ..machine }
    }

    fn on_ports(ports: &[&str], machine: Fingerprint) -> Fingerprint {
        Fingerprint { ports: ports.iter().map(|&port| port.into()).collect(), ..machine }
    }

    fn register(binding: &mut Binding, shown: impl Into<Shown>) -> Admission {
        binding.admit(shown.into(), &BTreeSet::new(), true, 0)
    }

    fn bound_to(first: Fingerprint) -> Binding {
        let mut binding = Binding::default();
        assert_eq!(register(&mut binding, first), SameMachine);
        binding
    }

    #[test]
    fn a_node_that_is_bound_to_a_tpm_never_falls_back_by_itself() {
        let rig = || machine(&[1], &[2, 3]);
        let mut binding = bound_to(with_tpm(1, on_ports(&["a"], rig())));
        assert_eq!(register(&mut binding, None), Unidentified);
        assert_eq!(register(&mut binding, with_tpm(2, rig())), Refused(OtherTpm));
        assert_eq!(register(&mut binding, with_tpm(1, machine(&[], &[]))), SameMachine);
        assert_eq!(register(&mut binding, rig()), Refused(NoTpm));
        assert_eq!(binding.kind(), IdentityKind::Tpm);

        binding.approve(false, false);
        assert_eq!(binding.kind(), IdentityKind::Serials);
        assert_eq!(register(&mut binding, machine(&[9], &[])), Refused(OtherSerials));
        assert_eq!(register(&mut binding, rig()), SameMachine);
    }

    #[test]
    fn serial_numbers_survive_repairs_and_a_moved_part_is_not_the_machine() {
        for (bound, shown, is_same) in [
            (machine(&[1], &[2]), machine(&[1], &[9]), true),
            (machine(&[1, 2], &[3, 4, 5, 6]), machine(&[1, 2], &[]), true),
            (machine(&[1, 2], &[3]), machine(&[1], &[3]), true),
            (machine(&[1], &[2, 3]), machine(&[], &[2, 3]), true),
            (machine(&[], &[1, 2]), machine(&[], &[1, 9]), true),
            (machine(&[1], &[2]), machine(&[9], &[2]), false),
            (machine(&[], &[1, 2, 3]), machine(&[], &[1, 8, 9]), false),
            (machine(&[1], &[]), machine(&[], &[]), false),
        ] {
            let expected = if is_same { SameMachine } else { Refused(OtherSerials) };
            assert_eq!(register(&mut bound_to(bound.clone()), shown), expected, "{bound:?}");
        }
    }

    #[test]
    fn the_binding_follows_parts_that_are_replaced_one_by_one() {
        let mut binding = bound_to(machine(&[], &[1, 2]));
        for parts in [&[1][..], &[2, 3], &[3, 4]] {
            assert_eq!(register(&mut binding, machine(&[], parts)), SameMachine);
            assert_eq!(binding.kind(), IdentityKind::Serials);
        }
        assert_eq!(register(&mut binding, machine(&[], &[1, 2])), Refused(OtherSerials));
    }

    #[test]
    fn a_tpm_that_comes_and_goes_with_the_firmwares_settings_is_bound_only_by_approval() {
        let rig = || machine(&[1], &[]);
        let mut binding = bound_to(rig());
        for shown in [with_tpm(1, rig()), rig(), with_tpm(1, rig())] {
            assert_eq!(register(&mut binding, shown), SameMachine);
            assert_eq!(binding.kind(), IdentityKind::Serials);
        }
        binding.approve(true, false);
        assert_eq!(binding.kind(), IdentityKind::Tpm);
    }

    #[test]
    fn serial_numbers_count_only_on_the_port_that_was_bound() {
        let on = |ports| on_ports(ports, machine(&[1], &[]));
        let mut binding = bound_to(on(&["a", "b"]));
        assert_eq!(register(&mut binding, on(&["b", "c"])), SameMachine);
        for ports in [&["c"][..], &[]] {
            assert_eq!(register(&mut binding, on(ports)), Refused(OtherPort));
        }
    }

    #[test]
    fn guessing_ends_after_ten_different_tries_and_one_machine_may_ask_for_ever() {
        let mut binding = bound_to(machine(&[1], &[]));
        for _ in 0..100 {
            assert_eq!(register(&mut binding, machine(&[2], &[])), Refused(OtherSerials));
        }
        for guess in 3..12 {
            assert_eq!(register(&mut binding, machine(&[guess], &[])), Refused(OtherSerials));
        }
        assert_eq!(register(&mut binding, machine(&[1], &[])), Refused(TooManyGuesses));
        let later = |binding: &mut Binding, board| {
            binding.admit(Some(machine(&[board], &[])), &BTreeSet::new(), true, GUESS_PERIOD_MS)
        };
        assert_eq!(later(&mut binding.clone(), 1), SameMachine);
        let mut attacked = binding.clone();
        assert_eq!(
            [20, 1].map(|board| later(&mut attacked, board)),
            [OtherSerials, TooManyGuesses].map(Refused)
        );
        binding.approve(false, false);
        assert_eq!(register(&mut binding, machine(&[1], &[])), SameMachine);
    }

    #[test]
    fn a_node_with_nothing_to_show_boots_and_no_later_claim_binds_it() {
        let mut binding = bound_to(on_ports(&["a"], machine(&[], &[1])));
        let bare = |port| on_ports(&[port], machine(&[], &[]));
        for shown in [Some(with_tpm(1, machine(&[2], &[]))), None, Some(bare("b"))] {
            assert_eq!(register(&mut binding, shown), SameMachine);
            assert_eq!(binding.kind(), IdentityKind::Nothing);
        }
        binding.approve(true, true);
        assert_eq!(binding.kind(), IdentityKind::Mac);
        assert_eq!(register(&mut binding, bare("a")), Refused(OtherPort));
        assert_eq!(register(&mut binding, None), Unidentified);
        assert_eq!(register(&mut binding, bare("b")), SameMachine);
    }

    #[test]
    fn trusting_macs_changes_nothing_for_a_node_that_is_bound() {
        let mut binding = bound_to(with_tpm(1, machine(&[], &[])));
        assert_eq!(register(&mut binding, machine(&[], &[])), Refused(NoTpm));
        binding.approve(false, true);
        assert_eq!(register(&mut binding, machine(&[], &[])), Refused(NoTpm));
    }

    #[test]
    fn a_host_key_that_anyone_could_fetch_is_replaced_once_the_node_is_bound() {
        let mut binding = bound_to(machine(&[], &[]));
        let rig = || with_tpm(1, machine(&[], &[]));
        register(&mut binding, rig());
        binding.approve(true, false);
        assert_eq!([(); 2].map(|()| register(&mut binding, rig())), [OtherMachine, SameMachine]);
    }

    #[test]
    fn a_number_that_turns_out_to_be_common_stops_counting() {
        let mut binding = Binding::default();
        binding.approve(false, true);
        register(&mut binding, machine(&[1], &[]));
        assert_eq!(binding.admit(Some(machine(&[1], &[])), &hashes(&[1]), true, 0), OtherMachine);
        assert_eq!(binding.kind(), IdentityKind::Nothing);
    }

    #[test]
    fn approval_keeps_a_running_or_absent_node_and_never_opens_a_gap() {
        for (forger_asked, is_running) in [(true, true), (false, false)] {
            let mut binding = bound_to(machine(&[1], &[]));
            if forger_asked {
                register(&mut binding, machine(&[2], &[]));
            }
            binding.approve(is_running, false);
            assert_eq!(register(&mut binding, machine(&[2], &[])), Refused(OtherSerials));
        }
    }

    #[test]
    fn an_old_image_earns_secrets_until_the_node_is_bound_and_again_once_it_is_approved() {
        let mut binding = Binding::default();
        assert_eq!(register(&mut binding, None), SameMachine);
        assert_eq!(register(&mut binding, machine(&[1], &[])), SameMachine);
        assert_eq!(register(&mut binding, None), Unidentified);
        assert!(binding.is_unidentified());
        binding.approve(false, false);
        assert!(!binding.is_unidentified());
        assert_eq!(register(&mut binding, None), SameMachine);
        assert_eq!(binding.kind(), IdentityKind::Unbound);
    }

    #[test]
    fn an_unknown_node_is_never_refused_but_two_machines_never_share_its_host_key() {
        let mut binding = Binding::default();
        for (shown, expected) in [
            (with_tpm(1, machine(&[1], &[])), SameMachine),
            (on_ports(&["a"], machine(&[1], &[])), SameMachine),
            (machine(&[], &[]), OtherMachine),
            (machine(&[], &[]), SameMachine),
            (machine(&[1], &[]), OtherMachine),
        ] {
            assert_eq!(binding.admit(Some(shown), &BTreeSet::new(), false, 0), expected);
        }
    }
}
