//! Simulated nodes that fetch from each other.

use rigboot_formats::command::output_of;
use rigboot_lab::Network;
use rigboot_tests::swarm::{Layout, Swarm};
use rigboot_tests::{TIMEOUT, assert_contains, wait_for_text};
use serde_json::json;

/// A copy takes three seconds.
const SMALL: Layout = Layout { nodes: 12, switches: 2, bits_per_second: 20_000_000, scale: 20.0 };

#[test]
fn a_swarm_gets_the_right_bytes_past_a_corrupt_peer_a_power_cut_and_a_restart_of_the_head() {
    let mut swarm = Swarm::new("swarm", SMALL);
    swarm.prepare_nodes(|number| if number == 0 { "corrupt" } else { "node" });
    swarm.power_on(1..SMALL.nodes);
    swarm.site.wait_for_log("n0: served wrong bytes");
    swarm.cut_power(1);
    swarm.site.kill_head();
    swarm.site.start_head();
    swarm.wait_for("done", 2..SMALL.nodes, TIMEOUT);
    assert!((2..SMALL.nodes).all(|number| swarm.has_the_right_bytes(number)));
    assert_contains(
        &(2..SMALL.nodes).map(|number| swarm.log(number)).collect::<String>(),
        "n0 sent wrong bytes",
    );
    // The corrupt peer took one copy too.
    let copies = swarm.bytes_from_head() / swarm.copy_bytes();
    assert!(copies < 7.0, "{copies}");
}

#[test]
fn an_accused_source_is_still_used_until_peer_delivery_is_switched_off() {
    let mut swarm = Swarm::new("accused", Layout { nodes: 4, switches: 1, ..SMALL });
    swarm.prepare_nodes(|_| "node");
    swarm.power_on([0]);
    swarm.wait_for("done", [0], TIMEOUT);
    let accused = json!({"node": format!("{}:8473", swarm.nodes[0].address)});
    let report = |swarm: &Swarm, host: &Network, offset: u64| {
        let report = json!({"port": 8473, "blob": swarm.blobs[0].hash, "offset": offset, "source": accused, "failed": true});
        let mut curl = host.command("curl");
        curl.args(["--silent", "--noproxy", "*", "--json", &report.to_string()]);
        output_of(curl.arg("http://10.77.0.1:8470/boot/v1/peers/progress")).unwrap()
    };
    for offset in 0..5 {
        assert_contains(
            &report(&swarm, &swarm.nodes[1].host, offset * 100_000),
            r#""source":"head""#,
        );
    }
    assert_contains(&report(&swarm, &swarm.dhcp_relay, 0), "no node booted at 10.77.0.2");
    swarm.power_on([2]);
    swarm.wait_for("done", [2], TIMEOUT);
    assert_contains(&swarm.log(2), "from n0");
    assert!(!swarm.site.head_log().contains("wrong bytes"));

    swarm.site.configure("[peers]\nenabled = false");
    wait_for_text("is off", || report(&swarm, &swarm.nodes[1].host, 0));
    swarm.power_on([3]);
    swarm.wait_for("done", [3], TIMEOUT);
    assert_eq!(swarm.log(3).matches(" from ").count(), 3);
    assert_eq!(swarm.log(3).matches("from the head").count(), 3);
}

#[test]
fn a_node_is_sent_to_the_holder_on_its_own_switch() {
    // The root must be large enough to show the head what a good rate is.
    let mut swarm = Swarm::new("own-switch", Layout { nodes: 4, scale: 40.0, ..SMALL });
    swarm.prepare_nodes(|_| "node");
    for number in 0..4 {
        swarm.power_on([number]);
        swarm.wait_for("done", [number], TIMEOUT);
    }
    for (asker, holder) in [(2, "from n0\n"), (3, "from n1\n")] {
        assert_eq!(swarm.log(asker).matches(holder).count(), 3, "{}", swarm.log(asker));
    }
}
