//! Who may register and report as whom.

use futures_util::StreamExt;
use rigboot_delivery::client::Endpoint;
use rigboot_delivery::link;
use rigboot_formats::Hash;
use rigboot_formats::kernel_args::HeadArgs;
use rigboot_formats::wire::{
    self, BootEvent, BootReport, Inventory, Registration, RegistrationReply, ReportReply, Stage,
    StageOutcome,
};
use rigboot_tests::node::{SimulatedNode, tls};
use rigboot_tests::{Site, assert_contains};

async fn register(node: &SimulatedNode, boot: &HeadArgs) -> Result<RegistrationReply, String> {
    register_by(&tls(boot, None), node, boot).await
}

async fn register_by(
    head: &Endpoint,
    node: &SimulatedNode,
    boot: &HeadArgs,
) -> Result<RegistrationReply, String> {
    let inventory =
        Inventory { cpu: "\x1b[2Jcpu".into(), memory_bytes: u64::MAX, ..Inventory::default() };
    let registration = Registration { boot: boot.boot, mac: node.mac, inventory, evidence: None };
    head.post(wire::REGISTER_PATH, &registration).await.map_err(|error| format!("{error:#}"))
}

async fn report_stage(head: &Endpoint, path: &str, stage: Stage) -> anyhow::Result<ReportReply> {
    head.post(
        path,
        &BootReport {
            is_progressing: false,
            events: vec![BootEvent::new(stage, StageOutcome::Reached, "says the node")],
        },
    )
    .await
}

/// Returns a head and two nodes that have their leases.
fn start(name: &str) -> (Site, [SimulatedNode; 2]) {
    let site = Site::start_with_filler(name, "");
    let nodes = [1, 2].map(|number| SimulatedNode::join(&site, number, &[]));
    (site, nodes)
}

#[track_caller]
fn assert_refused<T>(result: Result<T, String>, cause: &str) {
    assert_contains(&result.err().expect("the head accepted it"), cause);
}

#[test]
fn only_root_on_the_node_itself_registers_a_boot_and_only_with_the_right_head() {
    let (_site, [one, two]) = start("registration-refusals");
    let boot = one.begin_boot();
    let other_boot = two.begin_boot();
    one.block_on(async {
        assert_refused(
            register(&one, &HeadArgs { tls_pin: Hash::of(b""), ..boot }).await,
            "TLS key",
        );
        assert_refused(register(&two, &other_boot).await, "is not leased to");
        assert_refused(register(&two, &boot).await, "belongs to another node");
        // A client that has a token connects from an unprivileged port.
        let from_any_port = tls(&boot, Some(Hash::of(b"no token")));
        assert_refused(register_by(&from_any_port, &one, &boot).await, "only root");
        register(&one, &boot).await.unwrap();
    });
}

#[test]
fn each_node_gets_its_own_identity_and_its_inventory_is_shown_escaped() {
    let (site, nodes) = start("registration-identities");
    let [first, second] =
        nodes.each_ref().map(|node| node.block_on(register(node, &node.begin_boot())).unwrap());
    assert!(first.machine_id != second.machine_id);
    assert!(first.ssh_host_key != second.ssh_host_key);
    assert_ne!(first.name, second.name);
    assert_contains(&site.data.rigboot(&["node", "show", first.name.as_str()]), "\\u{1b}[2Jcpu");
}

#[test]
fn a_token_speaks_for_one_node_and_never_for_its_proof() {
    let (site, [one, two]) = start("registration-reports");
    two.block_on(register(&two, &two.begin_boot())).unwrap();
    let boot = one.begin_boot();
    one.block_on(async {
        let head = tls(&boot, Some(register(&one, &boot).await.unwrap().token));
        report_stage(&head, wire::REPORT_PATH, Stage::Proved).await.unwrap();
        assert!(report_stage(&tls(&boot, None), wire::REPORT_PATH, Stage::Ready).await.is_err());
        let plain = Endpoint::Plain(boot.http.into());
        assert!(
            report_stage(&plain, &wire::early_report_path(boot.boot), Stage::Root).await.is_err()
        );
        assert_eq!(site.node(one.mac)["stage"], "loader");
        report_stage(&head, wire::REPORT_PATH, Stage::Root).await.unwrap();
    });
    assert_eq!(site.node(one.mac)["stage"], "root");
    assert_eq!(site.node(two.mac)["stage"], "loader");
}

#[test]
fn a_new_boot_registers_only_once_the_old_one_is_silent_and_ends_its_token() {
    let (site, [node, _]) = start("registration-takeover");
    let boot = node.begin_boot();
    node.block_on(async {
        let first = register(&node, &boot).await.unwrap();
        let head = tls(&boot, Some(first.token));
        report_stage(&head, wire::REPORT_PATH, Stage::Root).await.unwrap();
        // The agent answers the head's pings only while it is being read.
        let mut agent = link::connect(&head).await.unwrap();
        agent.next().await.unwrap().unwrap();
        let next_boot = node.begin_boot();
        tokio::select! {
            _ = async { while agent.next().await.is_some() {} } => panic!("the first agent was dropped"),
            second = register(&node, &next_boot) => assert_refused(second, "the first still answers"),
        }
        assert_contains(&site.node(node.mac)["events"].to_string(), "refused: a second machine registered");

        let second = register(&node, &next_boot).await.unwrap();
        assert!(second.token != first.token);
        assert!(second.machine_id == first.machine_id);
        assert!(second.ssh_host_key == first.ssh_host_key);
        assert!(report_stage(&head, wire::REPORT_PATH, Stage::Ready).await.is_err());
    });
}
