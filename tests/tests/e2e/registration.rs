//! Who may register and report as whom.

use futures_util::StreamExt;
use rigboot_delivery::client::Endpoint;
use rigboot_delivery::link;
use rigboot_formats::Hash;
use rigboot_formats::kernel_args::HeadArgs;
use rigboot_formats::wire::{
    self, Event, Inventory, Outcome, Registration, Report, ReportReply, Stage, Welcome,
};
use rigboot_tests::{Site, assert_contains};

use rigboot_tests::stand_in::{StandIn, begin_boot, play, tls};

async fn register(node: &StandIn, boot: &HeadArgs) -> Result<Welcome, String> {
    register_by(&tls(boot, None), node, boot).await
}

async fn register_by(head: &Endpoint, node: &StandIn, boot: &HeadArgs) -> Result<Welcome, String> {
    let inventory =
        Inventory { cpu: "\x1b[2Jcpu".into(), memory_bytes: u64::MAX, ..Inventory::default() };
    let registration = Registration { boot: boot.boot, mac: node.mac, inventory };
    head.post(wire::REGISTER_PATH, &registration).await.map_err(|error| format!("{error:#}"))
}

async fn claim(head: &Endpoint, path: &str, stage: Stage) -> anyhow::Result<ReportReply> {
    head.post(path, &Report { events: vec![Event::new(stage, Outcome::Reached, "says the node")] })
        .await
}

#[test]
fn a_token_speaks_for_one_boot_of_one_node_and_never_for_its_proof() {
    let site = Site::start("registration", "");
    let (one, two) = (StandIn::join(&site, 1, &[]), StandIn::join(&site, 2, &[]));
    let (boot, other_boot) = (begin_boot(&one), begin_boot(&two));
    let mut other = None;
    play(&two, async { other = register(&two, &other_boot).await.ok() });
    play(&one, async {
        assert_contains(
            &register(&one, &HeadArgs { tls_pin: Hash::of(b""), ..boot }).await.err().unwrap(),
            "TLS key",
        );
        assert_contains(&register(&two, &other_boot).await.err().unwrap(), "is not leased to");
        assert_contains(&register(&two, &boot).await.err().unwrap(), "belongs to another node");
        let from_any_port = tls(&boot, Some(Hash::of(b"no token")));
        assert_contains(
            &register_by(&from_any_port, &one, &boot).await.err().unwrap(),
            "only root",
        );
        let (first, other) = (register(&one, &boot).await.unwrap(), other.unwrap());
        assert!(
            first.machine_id != other.machine_id
                && first.ssh_host_key != other.ssh_host_key
                && first.name != other.name
        );
        assert_contains(
            &site.data.rigboot(&["node", "show", first.name.as_str()]),
            "\\u{1b}[2Jcpu",
        );

        let head = tls(&boot, Some(first.token));
        claim(&head, wire::REPORT_PATH, Stage::Proved).await.unwrap();
        assert!(claim(&tls(&boot, None), wire::REPORT_PATH, Stage::Ready).await.is_err());
        assert!(
            claim(
                &Endpoint::Plain(boot.http.into()),
                &wire::early_report_path(boot.boot),
                Stage::Root
            )
            .await
            .is_err()
        );
        assert_eq!(site.node(one.mac)["stage"], "loader");
        claim(&head, wire::REPORT_PATH, Stage::Root).await.unwrap();
        assert_eq!(
            (site.node(one.mac)["stage"].as_str(), site.node(two.mac)["stage"].as_str()),
            (Some("root"), Some("loader"))
        );

        // Reading is what answers the head's pings.
        let mut agent = link::connect(&head).await.unwrap();
        agent.next().await.unwrap().unwrap();
        let next_boot = begin_boot(&one);
        tokio::select! {
            _ = async { while agent.next().await.is_some() {} } => panic!("the first agent was dropped"),
            second = register(&one, &next_boot) => assert_contains(&second.err().unwrap(), "the first still answers"),
        }
        assert_contains(
            &site.node(one.mac)["events"].to_string(),
            "refused: a second machine registered",
        );

        let second = register(&one, &next_boot).await.unwrap();
        assert!(
            second.token != first.token
                && second.machine_id == first.machine_id
                && second.ssh_host_key == first.ssh_host_key
        );
        assert!(claim(&head, wire::REPORT_PATH, Stage::Ready).await.is_err());
    });
}
