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
