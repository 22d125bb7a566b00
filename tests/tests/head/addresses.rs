//! Which address a machine gets, among other machines, relays and subnets.

use rigboot_formats::Mac;
use rigboot_formats::command::output_of;
use rigboot_formats::kernel_args::KernelArgs;
use rigboot_lab::Network;
use rigboot_tests::node::SimulatedNode;
use rigboot_tests::routers::{RELAYED, start_relay_with};
use rigboot_tests::{Data, Site, assert_contains, program};

/// Adds a machine that has been given its address by hand.
fn machine_at(network: &Network, number: u8, address: &str) -> Network {
    let machine = Network::new(None).unwrap();
    network.plug(&machine, "eth0", Mac([2, 9, 0, 0, 0, number])).unwrap();
    machine.run(&format!("ip address add {address} dev eth0")).unwrap();
    machine
}

fn drop_all_input(machine: &Network) {
    let rules =
        "table ip wall { chain input { type filter hook input priority 0; policy drop; }; }";
    output_of(machine.command("nft").arg(rules)).unwrap();
}

#[test]
fn a_head_without_privileges_passes_over_addresses_in_use_even_behind_a_firewall() {
    let mut site = Site::new(Data::with_filler("in-use"), "");
    let _pdu = machine_at(&site.network, 1, "10.77.0.10/16");
    let rig = machine_at(&site.network, 2, "10.77.0.11/16");
    drop_all_input(&rig);
    let mut head = site.network.command("setpriv");
    head.args(["--bounding-set=-all,+net_bind_service", "--pdeathsig", "KILL"]);
    site.start_head_as(head.arg(program("rigboot")).arg("serve"));
    assert_eq!(SimulatedNode::firmware(&site, 1, "PXEClient", 0).address.to_string(), "10.77.0.12");
    site.wait_for_log("does not get 10.77.0.11, which 02:09:00:00:00:02 is using");
}

#[test]
fn behind_a_relay_that_selects_the_link_a_node_gets_a_free_address_of_its_own_subnet() {
    let site = Site::start_with_filler("link-selection", RELAYED);
    let (rack, _relay) = start_relay_with(&site, "-U up0");
    let pdu = machine_at(&rack, 1, "10.78.0.10/24");
    pdu.run("ip route add default via 10.78.0.1").unwrap();
    assert_eq!(SimulatedNode::join_on(&site, &rack, 1, &[]).address.to_string(), "10.78.0.11");
}

#[test]
fn a_fixed_address_follows_an_edited_mac_and_is_missed_aloud_while_it_is_in_use() {
    let entry = |number| {
        format!("[[node]]\nname = 'one'\nmac = '02:00:00:00:00:0{number}'\naddress = '10.77.5.5'")
    };
    let mut site = Site::start_with_filler("edited-mac", &entry(1));
    let join = |site: &Site, number| SimulatedNode::firmware(site, number, "PXEClient", 0);
    assert_eq!(join(&site, 1).address.to_string(), "10.77.5.5");
    site.configure(&entry(2));
    site.wait_for_log("configuration applied");
    let successor = join(&site, 2);
    assert_eq!(successor.address.to_string(), "10.77.5.5");

    site.kill_head();
    site.configure(&entry(3));
    site.start_head();
    assert_eq!(join(&site, 3).address.to_string(), "10.77.0.10");
    let shown = site.data.rigboot(&["node", "show", "one"]);
    assert_contains(
        &shown,
        "does not get its fixed address 10.77.5.5, which 02:00:00:00:00:02 is using",
    );
    assert_contains(&site.data.rigboot(&["node", "list"]), "not with its fixed address 10.77.5.5");
}

#[test]
fn two_subnets_of_one_interface_are_both_served() {
    let settings = "[[network]]\ninterface = 'lab0'\nsubnet = '10.80.0.0/24'
        [[node]]\nmac = '02:00:00:00:00:02'\naddress = '10.80.0.7'";
    let mut site = Site::new(Data::with_filler("second-subnet"), settings);
    site.network.run("ip address add 10.80.0.1/24 dev lab0 label lab0:1").unwrap();
    site.start_head();
    for (number, address, head) in [(1, "10.77.0.10", "10.77.0.1"), (2, "10.80.0.7", "10.80.0.1")] {
        let client = SimulatedNode::firmware(&site, number, "PXEClient", 0);
        assert_eq!(
            (client.lease_option("ip"), client.lease_option("siaddr")),
            (Some(address), Some(head))
        );
    }
}

#[test]
fn a_node_is_one_node_whichever_of_its_nics_boots() {
    let entry = "[[node]]\nname = 'one'\nmac = ['02:00:00:00:00:01', '02:00:00:00:00:02']";
    let site = Site::start_with_filler("two-nics", entry);
    let boot_from = |number| {
        let nic = SimulatedNode::firmware(&site, number, "PXEClient", 0);
        let arguments: KernelArgs = nic.script().parse().unwrap();
        assert_eq!(arguments.boot_mac, Some(nic.mac));
        let boot = arguments.head.unwrap();
        let reply = nic.block_on(nic.register_showing(&boot, Default::default(), None)).unwrap();
        (nic.address, reply.name, reply.machine_id)
    };
    assert_eq!(boot_from(2), boot_from(1));
    assert_eq!(site.data.json(&["node", "list"]).as_array().unwrap().len(), 1);
    assert_eq!(site.node(Mac([2, 0, 0, 0, 0, 2]))["name"], "one");
}
