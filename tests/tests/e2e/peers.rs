//! Delivery of a real release: the small stage 1, admission control, and guests that serve guests.

use rigboot_formats::image::Image;

use rigboot_lab::{Boot, MachineSpec, Network};
use rigboot_tests::node::SimulatedNode;
use rigboot_tests::swarm::Swarm;
use rigboot_tests::{Checks, Data, Site, assert_contains, wait_until};
use serde_json::{Value, json};

#[test]
fn ipxe_gets_only_the_driver_for_its_nic_unless_that_has_failed() {
    let site = Site::start("small-stage1", "[peers]\nenabled = false");
    let image: Image = serde_json::from_value(site.data.manifest("images/default")).unwrap();
    let client = SimulatedNode::join(&site, 1, &[]);
    let script = client.script();
    assert!(!script.contains("rigboot.peer"), "{script}");
    let stage1 = |script: &str, nic| {
        let line = script.lines().find(|line| line.starts_with("initrd")).unwrap();
        let path = line.split(":8470").nth(1).unwrap().split(' ').next().unwrap();
        let file = site.data.path("stage1");
        client.curl(
            &["--fail", "-o", file.to_str().unwrap()],
            &path.replace("${netX/busid:hexhyp}", nic),
        );
        (
            file.metadata().unwrap().len(),
            site.data.shell(
                "zstd -dc stage1 | grep -aoE '[a-z0-9_-]+\\.(ko\\.xz|fw)\\b[^\"]' | tr -d '\\0'",
            ),
        )
    };
    let (size, files) = stage1(&script, "01-10-ec-81-68");
    assert!(image.kernel.size + size < 16_500_000, "{size}");
    for file in ["r8169.ko", "realtek.ko", "rtl8168h-2.fw"] {
        assert_contains(&files, file);
    }
    assert!(!files.contains("e1000"), "{files}");
    assert_contains(&stage1(&script, "01-15-b3-10-03").1, "mlx4_en.ko");
    for unknown in ["01-ff-ff-00-01", "07-10-ec-81-68", ""] {
        assert_eq!(stage1(&script, unknown).0, image.stage1.size);
    }
    // This boot's kernel never calls.
    assert_eq!(stage1(&client.script(), "01-10-ec-81-68").0, size);
    for _ in 0..2 {
        assert_eq!(stage1(&client.script(), "01-10-ec-81-68").0, image.stage1.size);
    }
}

#[test]
#[ignore = "slow; make test-full runs it"]
fn ipxe_and_grub_wait_over_a_minute_for_admission_while_dhcp_and_the_api_answer() {
    let site = Site::start("admission", "[[node]]\nmac = '52:54:00:00:00:02'\nloader = 'shim'");
    let kernel = serde_json::from_value(site.data.manifest("images/default")["kernel"].clone());
    site.network.shape(Network::BRIDGE, 100_000_000).unwrap();
    // Each download takes a second of the link.
    let host = site.client_host();
    let clients = 1..=150;
    let mut downloads = Vec::from_iter(clients.map(|number| {
        let address = format!("10.77.255.{number}");
        host.run(&format!("ip address add {address}/16 dev eth0")).unwrap();
        let mut curl = host.command("curl");
        curl.args(["--silent", "--fail", "--noproxy", "*", "-o", "/dev/null", "--interface"]);
        curl.args([address, Swarm::blob_url(kernel.as_ref().unwrap())]).spawn().unwrap()
    }));
    for guest in [1, 2].map(|number| site.power_on(&MachineSpec::new(number, Boot::UefiPxe))) {
        let node = site.wait_for_stage(&guest, "kernel");
        assert!(event(&node, "has waited 60 s").is_some(), "{node:#}");
        let console = guest.console.log();
        assert!(!console.contains("timed out") && !console.contains("error:"), "{console}");
        assert_eq!(event(&node, "iPXE failed"), None);
        assert_eq!(node["other_boots"], json!([]));
    }
    assert!(downloads.iter_mut().all(|curl| curl.wait().unwrap().success()));
}

const RELAY_IS_CONFINED: &str = r#"
    timeout 60 sh -c 'while grep -qa relay-while-bootin[g] /proc/[0-9]*/cmdline; do sleep 1; done'
    relay=/proc/$(systemctl show --property MainPID --value rigboot-relay)
    [ "$(awk '/^Uid/ { print $3 }' "$relay/status")" = 65534 ]
    [ "$(readlink "$relay/root")" = /run/initramfs/relay/shelf ]
    [ "$(ls "$relay/root/" | grep -Ev '^[0-9a-f]{64}(\.tree|\.pinned)?$' | xargs)" = 'bell relay' ]
    # The root that it serves is the one that is mounted, and no copy.
    root=$(echo /run/initramfs/relay/shelf/*.pinned)
    [ "$(losetup -nO BACK-INO | xargs)" = "$(stat -c %i "${root%.pinned}")" ]
"#;

fn event<'a>(node: &'a Value, start: &str) -> Option<&'a str> {
    let mut details =
        node["events"].as_array()?.iter().filter_map(|event| event["detail"].as_str());
    details.find(|detail| detail.starts_with(start))
}

#[test]
#[ignore = "slow; make test-full runs it"]
fn a_guest_boots_from_another_and_goes_on_from_the_head_when_that_one_loses_power() {
    let names = "[[node]]\nmac = '52:54:00:00:00:01'\nname = 'first'";
    let mut site =
        Site::new(Data::new("guest-to-guest"), &format!("[peers]\nupload_mbit = 50\n{names}"));
    site.data.shell("head -c 30M /dev/urandom >noise");
    site.data.build_plugin(
        "bulk",
        "depends = ['pog-miner']\n[[files]]\npath = '/opt/noise'\nsource = 'noise'",
    );
    site.start_head();
    // Were the head much faster than an emulated guest, it would rightly take over.
    site.network.shape(Network::BRIDGE, 50_000_000).unwrap();
    let first = site.power_on(&MachineSpec::new(1, Boot::Bios));
    let node = site.wait_for_stage(&first, "ready");
    assert!(event(&node, "fetched and verified the root").unwrap().ends_with("MB from the head"));
    let mut checks = Checks::default();
    checks.run("the relay is confined", || site.run_in(&first, RELAY_IS_CONFINED));

    let from_first = |port: &str| site.network.traffic(port).unwrap().0;
    let second = site.power_on(&MachineSpec::new(2, Boot::UefiPxe));
    site.wait_for_console(&second, "plugin pog-miner verified");
    let so_far = from_first(&first.port);
    wait_until("the first guest is serving the bulk", || {
        from_first(&first.port) > so_far + 2_000_000
    });
    drop(first);

    let node = site.wait_for_stage(&second, "plugins");
    for whole in ["fetched and verified the root", "plugin pog-miner verified"] {
        assert_contains(event(&node, whole).unwrap(), "MB from first");
    }
    let bulk = event(&node, "plugin bulk verified").unwrap();
    assert!(bulk.contains("MB from first, ") && bulk.ends_with("MB from the head"), "{bulk}");
    assert_contains(&site.data.rigboot(&["node", "show", "rig-525400000002"]), bulk);
    site.wait_for_stage(&second, "ready");
    let sum = site.data.shell("md5sum <noise");
    assert_eq!(site.run_in(&second, "md5sum </opt/noise"), sum);
}
