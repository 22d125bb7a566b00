//! Tests of the boot decision, and of the entitlement to secrets.

use std::sync::Arc;

use rigboot_api::Staleness;
use rigboot_formats::image::{RootMode, SHIM, UEFI_LOADER, UEFI_LOADER_WITH_DRIVERS};
use rigboot_formats::wire::Stage;

use super::decision::decide;
use super::entitlement::{gets_munge_key, operator_secrets};
use super::inputs::BootInputs;
use super::loader::choose_loader;
use super::samples::{self, DERIVED_MUNGE_KEY, LISTED, catalog, inputs, secrets};
use crate::model::history::BootHistory;
use crate::model::plan::BootPlan;

const GROUP_BY_MAC: &str = "[[group]]\nname = 'lab'\nmacs = ['02:*']\n";
const GROUP_BY_CPU: &str = "[[group]]\nname = 'lab'\ncpus = ['*Xeon*']\n";

fn plan(inputs: &BootInputs) -> BootPlan {
    decide(inputs, &BootHistory::default()).unwrap().plan
}

fn with_xeon(mut inputs: BootInputs) -> BootInputs {
    Arc::make_mut(&mut inputs.attributes).cpu = Some("Intel Xeon".into());
    inputs
}

/// Takes each boot's release and last stage, newest first.
fn history(boots: &[(u32, Stage)]) -> BootHistory {
    let boot = |&(release, stage): &(u32, Stage)| {
        let mut boot = samples::boot(stage);
        boot.plan.as_mut().unwrap().release = release;
        boot
    };
    BootHistory::new(boots.iter().map(boot).collect(), 0, None, 0)
}

#[test]
fn a_pin_outranks_the_groups_pointer_which_outranks_the_default() {
    let mut inputs = inputs(GROUP_BY_MAC);
    assert_eq!(plan(&inputs).release, 2);
    inputs.site.catalog = catalog(&[("default", 2), ("lab", 1)], None);
    assert_eq!(plan(&inputs).release, 1);
    inputs.pinned_release = Some(3);
    assert_eq!(plan(&inputs).release, 3);
    inputs.pinned_release = Some(9);
    assert_eq!(plan(&inputs).release, 1, "a pin to a release that is gone is ignored");
}

#[test]
fn without_a_promoted_release_the_error_names_the_remedy() {
    let mut inputs = inputs("");
    inputs.site.catalog = catalog(&[], None);
    let error = decide(&inputs, &BootHistory::default()).err().unwrap();
    assert!(error.to_string().contains("rigboot release create --promote"), "{error}");
}

#[test]
fn a_node_that_could_not_boot_its_release_gets_its_last_good_one_and_says_why() {
    let decision = decide(&inputs(""), &history(&[(2, Stage::Root), (1, Stage::Proved)])).unwrap();
    assert_eq!((decision.plan.release, decision.plan.failed_release), (1, Some(2)));
    assert_eq!(decision.release.number, 1);
    assert_eq!(decision.reasons[1], "release 1: its last good one, since release 2 did not boot");

    let pruned = decide(&inputs(""), &history(&[(2, Stage::Root), (0, Stage::Proved)])).unwrap();
    assert_eq!((pruned.plan.release, pruned.plan.failed_release), (2, None));
}

#[test]
fn the_narrowest_setting_wins_and_kernel_arguments_add_up() {
    let settings = format!(
        "[boot]\nroot = 'overlay'\nzram_percent = 20\nkernel_args = 'site'
        {GROUP_BY_MAC}root = 'zram'\nzram_percent = 30\nkernel_args = 'group'
        {LISTED}zram_percent = 40\nkernel_args = 'node'"
    );
    let decision = decide(&inputs(&settings), &BootHistory::default()).unwrap();
    assert_eq!((decision.plan.root, decision.plan.zram_percent), (RootMode::Zram, Some(40)));
    assert_eq!(
        decision.plan.kernel_args.join(" "),
        "console=tty0 loglevel=6 panic=10 systemd.watchdog_sec=60 site group node"
    );
    assert_eq!(decision.reasons[2], "zram root: set by its group");
}

#[test]
fn a_node_that_never_started_ipxe_gets_shim_unless_its_loader_is_set() {
    for (loader, ipxe_pending, expected) in [
        ("auto", false, (UEFI_LOADER, false)),
        ("auto", true, (SHIM, false)),
        ("snponly", true, (UEFI_LOADER, false)),
        ("ipxe", true, (UEFI_LOADER_WITH_DRIVERS, false)),
        ("shim", false, (SHIM, false)),
        ("undionly", false, (UEFI_LOADER, true)),
        ("undionly", true, (UEFI_LOADER, false)),
    ] {
        let mut inputs = inputs(&format!("[boot]\nloader = '{loader}'"));
        inputs.flags.ipxe_pending = ipxe_pending;
        let choice = choose_loader(&inputs);
        assert_eq!(
            (choice.uefi.as_str(), choice.replace_ipxe_rom),
            expected,
            "{loader}, {ipxe_pending}"
        );
    }
}

#[test]
fn new_settings_need_an_apply_and_a_new_kernel_argument_needs_a_reboot() {
    let running = plan(&inputs(LISTED));
    let mut with_secret = inputs(LISTED);
    with_secret.site.secrets = secrets(&[("all", "key")]);
    for (wanted, staleness) in [
        (inputs(LISTED), None),
        (with_secret, Some(Staleness::Apply)),
        (inputs(&LISTED.replace("one", "two")), Some(Staleness::Apply)),
        (inputs(&format!("{LISTED}kernel_args = 'quiet'")), Some(Staleness::Reboot)),
        (inputs(&format!("{GROUP_BY_MAC}{LISTED}")), Some(Staleness::Reboot)),
    ] {
        assert_eq!(running.staleness(&plan(&wanted)), staleness);
    }
}

/// Returns each granted secret as its name and its audience, and whether any was withheld.
fn granted(mut inputs: BootInputs) -> (Vec<String>, bool) {
    inputs.site.secrets = secrets(&[
        ("all", "a"),
        ("all", "b"),
        ("all", "c"),
        ("group:lab", "b"),
        ("group:lab", "c"),
        ("group:other", "d"),
        ("node:02:00:00:00:00:01", "c"),
        ("node:02:00:00:00:00:02", "e"),
    ]);
    let entitlement = operator_secrets(&inputs, &inputs.group());
    let secrets = entitlement.granted.values().map(|own| format!("{} {}", own.name, own.audience));
    (secrets.collect(), entitlement.withheld.is_some())
}

const WITH_GROUP: [&str; 3] = ["a all", "b group:lab", "c node:02:00:00:00:00:01"];
const WITHOUT_GROUP: [&str; 3] = ["a all", "b all", "c node:02:00:00:00:00:01"];

#[test]
fn only_a_listed_or_approved_node_gets_secrets_and_the_narrowest_audience_wins() {
    assert_eq!(granted(inputs(GROUP_BY_MAC)), (vec![], true));
    let mut approved = inputs(GROUP_BY_MAC);
    approved.flags.approved = true;
    for known in [approved, inputs(&format!("{GROUP_BY_MAC}{LISTED}"))] {
        assert_eq!(granted(known), (WITH_GROUP.map(String::from).into(), false));
    }
}

#[test]
fn a_node_whose_reported_hardware_chose_its_group_gets_none_of_the_groups_secrets() {
    let claimed = with_xeon(inputs(&format!("{GROUP_BY_CPU}{LISTED}")));
    assert_eq!(claimed.group().name.as_str(), "lab");
    assert_eq!(granted(claimed), (WITHOUT_GROUP.map(String::from).into(), true));

    let named = with_xeon(inputs(&format!("{GROUP_BY_CPU}{LISTED}group = 'lab'")));
    assert_eq!(granted(named).0, WITH_GROUP);
}

#[test]
fn a_node_cannot_reach_a_groups_secrets_by_hiding_the_hardware_of_an_earlier_group() {
    let earlier = GROUP_BY_CPU.replace("lab", "first");
    let hiding = inputs(&format!("{earlier}{GROUP_BY_MAC}{LISTED}"));
    assert_eq!(hiding.group().name.as_str(), "lab");
    assert_eq!(granted(hiding).0, WITHOUT_GROUP);
}

#[test]
fn a_subnets_secrets_follow_the_address_of_the_connection_and_not_that_of_dhcp() {
    let mut inputs =
        inputs(&format!("[[group]]\nname = 'lab'\nsubnets = ['10.1.0.0/24']\n{LISTED}"));
    Arc::make_mut(&mut inputs.attributes).address = Some([10, 1, 0, 5].into());
    assert_eq!(granted(inputs.clone().connecting_from([10, 1, 0, 5].into())).0, WITH_GROUP);
    assert_eq!(granted(inputs.connecting_from([10, 2, 0, 5].into())).0, WITHOUT_GROUP);
}

#[test]
fn the_munge_key_goes_only_to_known_slurm_members_that_could_not_have_lied_their_way_in() {
    let by_mac = format!("{GROUP_BY_MAC}{LISTED}");
    let by_cpu = format!("{GROUP_BY_CPU}{LISTED}");
    for (settings, slurm_for, expected) in [
        (&*by_mac, Some(&["lab"][..]), true),
        (&by_mac, Some(&["default"]), false),
        (&by_mac, None, false),
        (GROUP_BY_MAC, Some(&[]), false),
        (&by_cpu, Some(&["lab"]), false),
        (&by_cpu, Some(&[]), true),
    ] {
        let mut inputs = with_xeon(inputs(settings));
        inputs.site.catalog = catalog(&[("default", 2)], slurm_for);
        let release = &inputs.site.catalog.releases[&2].contents;
        assert_eq!(
            gets_munge_key(&inputs, &inputs.group(), release),
            expected,
            "{settings} {slurm_for:?}"
        );
        assert_eq!(plan(&inputs).settings.secrets.len(), usize::from(expected));
    }
}

#[test]
fn only_a_secret_for_all_nodes_replaces_the_derived_munge_key() {
    assert_eq!(secrets(&[("group:lab", "munge-key")]).munge_key(), DERIVED_MUNGE_KEY);
    assert_eq!(secrets(&[("all", "munge-key")]).munge_key(), b"all");
}
