//! What the operator is told about boots that go wrong, and about the head's own machine.

use std::net::UdpSocket;

use rigboot_formats::command::output_of;
use rigboot_formats::wire;
use rigboot_lab::Process;
use rigboot_tests::node::SimulatedNode;
use rigboot_tests::{
    Data, HEAD_ADDRESS, Outputs, Site, TIMEOUT, assert_contains, eventually, outputs_of, program,
    wait_until,
};

fn tftp(client: &SimulatedNode, name: &str) -> bool {
    output_of(client.host.command("atftp").args([
        "--get",
        "-r",
        name,
        "-l",
        "/dev/null",
        HEAD_ADDRESS,
    ]))
    .is_ok()
}

#[track_caller]
fn wait_for_stall(site: &Site, client: &SimulatedNode, cause: &str) {
    let stalled = || {
        site.node(client.mac)["stalled"]
            .as_str()
            .is_some_and(|text| text.contains(cause))
            .then_some(())
    };
    assert!(eventually(TIMEOUT / 20, stalled).is_some(), "{:#}", site.node(client.mac));
}

#[test]
fn a_stall_is_named_at_each_step_and_an_ipxe_that_never_starts_gives_way_to_shim() {
    let mut site = Site::start_with_filler("stalls", "[health]\nstall_seconds = 1");
    let client = SimulatedNode::firmware(&site, 1, "PXEClient", 7);
    wait_for_stall(&site, &client, "took the offer, never asked for the loader");
    assert_contains(&site.data.rigboot(&["node", "list"]), "STALLED");
    assert!(tftp(&client, "snponly.efi"));
    wait_for_stall(&site, &client, "fetched iPXE, never started it");

    drop(client);
    site.kill_head();
    site.start_head();
    let client = SimulatedNode::firmware(&site, 1, "PXEClient", 7);
    assert_eq!(client.lease_option("boot_file"), Some("shimx64.efi"));
    for name in ["shimx64.efi", "grubx64.efi", "beside/shim/grubx64.efi"] {
        assert!(tftp(&client, name), "{name}");
    }
    for name in ["revocations.efi", "\u{c2}Onboard"] {
        assert!(!tftp(&client, name), "{name}");
    }
    wait_for_stall(&site, &client, "fetched shim");
    let shown = site.data.rigboot(&["node", "show", "rig-020000000001"]);
    assert_contains(
        &shown,
        r#""\xc3\x82Onboard", which is no loader; its firmware may have handed shim"#,
    );
    assert!(!shown.contains("revocations"), "{shown}");

    let script = client.curl(&[], "/boot/v1/scripts/grub/02:00:00:00:00:01");
    assert_eq!(
        client.curl(&[], "/boot/v1/scripts/grub/02:00:00:00:00:01"),
        script,
        "GRUB asks twice in one boot"
    );
    wait_for_stall(&site, &client, "got its script, never fetched the kernel");
    // A boot that has begun keeps its files, whatever is released meanwhile.
    site.data.rigboot(&["release", "create", "--no-plugins", "--promote"]);
    let stage1 =
        script.split("initrd '(http,10.77.0.1:8470)").nth(1).unwrap().split('\'').next().unwrap();
    client.curl(&["--fail", "--output", "/dev/null"], stage1);
    wait_for_stall(&site, &client, "fetched its kernel, which never reached the network");
    assert_eq!(site.node(client.mac)["release"], 1);
}

#[test]
fn a_stalls_cause_fits_the_firmware_and_what_the_head_saw() {
    let site = Site::start_with_filler("stall-causes", "[health]\nstall_seconds = 1");
    let bios = SimulatedNode::firmware(&site, 1, "PXEClient", 0);
    assert!(tftp(&bios, "undionly.kpxe"));
    wait_for_stall(
        &site,
        &bios,
        "under BIOS, and has sent nothing since; is its switch port blocked",
    );

    let http = SimulatedNode::firmware(&site, 2, "HTTPClient", 16);
    wait_for_stall(&site, &http, "does its firmware allow only HTTPS");

    let uefi = SimulatedNode::firmware(&site, 3, "PXEClient", 7);
    assert!(tftp(&uefi, "snponly.efi") && tftp(&uefi, "autoexec.ipxe"));
    wait_for_stall(&site, &uefi, "started its loader, which never asked for its script");
    uefi.curl(&[], "/boot/v1/scripts/ipxe/02-00-00-00-00-04");
    wait_for_stall(&site, &uefi, "asked for the script of another MAC");
    site.wait_for_log("refused the script of 02:00:00:00:00:04");
}

#[test]
fn a_boot_that_reports_progress_is_not_stalled() {
    let site = Site::start_with_filler("progress", "[health]\nstall_seconds = 3");
    let node = SimulatedNode::join(&site, 1, &[]);
    let path = wire::early_report_path(node.begin_boot().boot);
    wait_for_stall(&site, &node, "got its script");
    node.curl(&["--json", r#"{"events": [], "is_progressing": true}"#], &path);
    assert_eq!(site.node(node.mac)["state"], "booting");
}

#[test]
fn each_firmware_gets_the_loader_that_the_nodes_entry_names() {
    let loaders = ["ipxe.efi", "loaders/undionly.kpxe", "loaders/own.efi"];
    let entries = (1..).zip(loaders).map(|(number, loader)| {
        format!("[[node]]\nmac = '02:00:00:00:00:0{number}'\nloader = '{loader}'\n")
    });
    let mut site = Site::new(Data::with_filler("own-loader"), &String::from_iter(entries));
    assert_contains(&outputs_of(&mut site.command(&["check"])).both(), "`loader` names");
    site.data.write("config/loaders/undionly.kpxe", "for BIOS");
    site.data.write("config/loaders/own.efi", "MZ for UEFI");
    site.start_head();
    for (number, architecture, name, own) in [
        (1, 7, "ipxe.efi", None),
        (1, 0, "ipxe.pxe", None),
        (2, 0, "undionly.kpxe", Some("for BIOS")),
        (2, 7, "snponly.efi", None),
        (3, 7, "own.efi", Some("MZ for UEFI")),
        (3, 0, "undionly.kpxe", None),
    ] {
        let client = SimulatedNode::firmware(&site, number, "PXEClient", architecture);
        assert_eq!(client.lease_option("boot_file"), Some(name));
        let fetched = site.data.path("fetched");
        client.curl(&["--output", fetched.to_str().unwrap()], &format!("/boot/v1/loaders/{name}"));
        assert!(
            std::fs::read(fetched).unwrap()
                == own.map_or_else(|| site.data.loader(name), Vec::from),
            "{name}"
        );
    }
}

fn has_read_all_datagrams(site: &Site, port: u16) -> bool {
    let sockets = site.network.run(&format!("ss -Hlun sport = :{port}")).unwrap();
    sockets.split_whitespace().nth(1).expect("the head does not listen") == "0"
}

#[test]
fn logs_are_kept_per_boot_as_text_within_a_rate_and_can_be_followed() {
    let site = Site::start_with_filler("logs", "");
    let client = SimulatedNode::join(&site, 1, &[]);
    client.script();
    let name = "rig-020000000001";
    let follower = Process::start(
        &mut site.data.command(&["node", "logs", "--follow", name]),
        &site.data.path("followed"),
    )
    .unwrap();
    let socket = client.host.inside(|| UdpSocket::bind("0.0.0.0:0")).unwrap().unwrap();
    let say = |port: u16, datagram: &str, shown: &str| {
        let heard = || {
            socket.send_to(datagram.as_bytes(), (HEAD_ADDRESS, port)).unwrap();
            follower.log().contains(shown).then_some(())
        };
        assert!(eventually(TIMEOUT / 20, heard).is_some(), "{shown:?}: {}", follower.tail());
    };
    say(514, "<6>ipxe: \x1b[2Jfirst boot", "loader  ipxe: \\u{1b}[2Jfirst boot");
    client.script();
    say(8472, "3,1,2500000,-;second boot", "kernel  [    2.500000] second boot");
    // Each batch fits the head's socket buffer, so the head reads all 2.7 MB.
    for _ in 0..60 {
        for _ in 0..50 {
            socket.send_to(&[b'x'; 900], (HEAD_ADDRESS, 8472)).unwrap();
        }
        wait_until("the head has read the batch", || has_read_all_datagrams(&site, 8472));
    }
    say(8472, "calm again", "lines came too fast, and were dropped");

    let now = site.data.rigboot(&["node", "logs", name]);
    let before = site.data.rigboot(&["node", "logs", name, "--previous", "1"]);
    assert_contains(&now, "second boot");
    assert!(!now.contains("first boot"));
    assert!(now.len() < 500_000, "{} bytes were kept", now.len());
    assert_contains(&before, "first boot");
}

const RANGE: &str = "range = '10.77.1.1-10.77.9.1'";

fn run_with_500_open_files(site: &Site, command: &str) -> Outputs {
    let mut limited = site.network.command("prlimit");
    limited.arg("--nofile=500").arg(program("rigboot")).arg(command);
    outputs_of(limited.env("RIGBOOT_DATA", &site.data.0))
}

#[track_caller]
fn assert_reports(outputs: &Outputs, code: i32, finding: &str) {
    assert_eq!(outputs.code, Some(code), "{}", outputs.both());
    assert_contains(&outputs.stdout, finding);
}

#[test]
fn doctor_names_what_is_wrong_with_the_heads_machine() {
    let site = Site::new(Data::empty("doctor"), RANGE);
    let report = run_with_500_open_files(&site, "doctor");
    for finding in [
        "no other DHCP server answers on lab0",
        "the limit on open files is 500, too low for 2049 addresses",
        " free",
    ] {
        assert_reports(&report, 0, finding);
    }
    let _tftp_port = site.network.inside(|| UdpSocket::bind("0.0.0.0:69")).unwrap().unwrap();
    assert_reports(&run_with_500_open_files(&site, "doctor"), 1, "another program holds UDP 69");
}

#[test]
fn check_names_what_is_wrong_with_the_configuration() {
    let site = Site::new(Data::empty("check-configuration"), RANGE);
    let check = || run_with_500_open_files(&site, "check");
    assert_reports(&check(), 0, "10.77.0.0/16: leases 10.77.1.1-10.77.9.1");
    site.configure("known-only = true");
    assert_reports(
        &check(),
        1,
        "rigboot.toml:4: unknown key `known-only`; did you mean `known_only`?",
    );
}
