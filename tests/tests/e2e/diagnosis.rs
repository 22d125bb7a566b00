//! What the operator is told about boots that go wrong, and about the head's own machine.

use std::net::UdpSocket;

use rigboot_lab::{Process, output_of};
use rigboot_tests::{Data, HEAD_ADDRESS, PATIENCE, Site, assert_contains, eventually, program};

use rigboot_tests::stand_in::StandIn;

fn tftp(client: &StandIn, name: &str) -> bool {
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
fn wait_for_stall(site: &Site, client: &StandIn, cause: &str) {
    let stalled = || {
        site.node(client.mac)["stalled"]
            .as_str()
            .is_some_and(|text| text.contains(cause))
            .then_some(())
    };
    assert!(eventually(PATIENCE / 20, stalled).is_some(), "{:#}", site.node(client.mac));
}

#[test]
fn a_stall_is_named_at_each_step_and_an_ipxe_that_never_starts_gives_way_to_shim() {
    let mut site = Site::start(
        "stalls",
        "[health]\nstall_seconds = 1\n[[node]]\nmac = '02:00:00:00:00:02'\nloader = 'ipxe.efi'",
    );
    let client = StandIn::firmware(&site, 1, "PXEClient", 7);
    wait_for_stall(&site, &client, "took the offer, never asked for the loader");
    assert_contains(&site.data.rigboot(&["node", "list"]), "STALLED");
    assert!(tftp(&client, "snponly.efi"));
    wait_for_stall(&site, &client, "fetched iPXE, never started it");

    drop(client);
    site.kill_head();
    site.start_head();
    let client = StandIn::firmware(&site, 1, "PXEClient", 7);
    assert_eq!(client.told("boot_file"), Some("shimx64.efi"));
    assert!(
        tftp(&client, "shimx64.efi")
            && tftp(&client, "grubx64.efi")
            && tftp(&client, "beside/shim/grubx64.efi")
    );
    assert!(!tftp(&client, "revocations.efi") && !tftp(&client, "\u{c2}Onboard"));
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
        script.split("initrd (http,10.77.0.1:8470)").nth(1).unwrap().split(';').next().unwrap();
    client.curl(&["--fail", "--output", "/dev/null"], stage1);
    wait_for_stall(&site, &client, "fetched its kernel, which never reached the network");
    assert_eq!(site.node(client.mac)["release"], 1);

    assert_eq!(StandIn::firmware(&site, 2, "PXEClient", 7).told("boot_file"), Some("ipxe.efi"));
}

#[test]
fn logs_are_kept_per_boot_as_text_within_a_rate_and_can_be_followed() {
    let site = Site::start("logs", "");
    let client = StandIn::join(&site, 1, &[]);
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
        assert!(eventually(PATIENCE / 20, heard).is_some(), "{shown:?}: {}", follower.tail());
    };
    say(514, "<6>ipxe: \x1b[2Jfirst boot", "loader  ipxe: \\u{1b}[2Jfirst boot");
    client.script();
    say(8472, "3,1,2500000,-;second boot", "kernel  [    2.500000] second boot");
    for _ in 0..3000 {
        socket.send_to(&[b'x'; 900], (HEAD_ADDRESS, 8472)).unwrap();
        std::thread::sleep(std::time::Duration::from_micros(100));
    }
    say(8472, "calm again", "lines came too fast, and were dropped");

    let (now, before) = (
        site.data.rigboot(&["node", "logs", name]),
        site.data.rigboot(&["node", "logs", name, "--previous", "1"]),
    );
    assert!(now.contains("second boot") && !now.contains("first boot") && now.len() < 500_000);
    assert_contains(&before, "first boot");
}

#[test]
fn check_and_doctor_name_what_is_wrong() {
    let site = Site::new(Data::empty("doctor"), "range = '10.77.1.1-10.77.9.1'");
    let run = |command: &str| {
        let mut limited = site.network.command("prlimit");
        let output = limited
            .arg("--nofile=500")
            .arg(program("rigboot"))
            .arg(command)
            .env("RIGBOOT_DATA", &site.data.0)
            .output()
            .unwrap();
        (output.status.code().unwrap(), String::from_utf8(output.stdout).unwrap())
    };
    let (status, said) = run("doctor");
    assert_eq!(status, 0, "{said}");
    for finding in [
        "no other DHCP server answers on lab0",
        "the limit on open files is 500, too low for 2049 addresses",
        " free",
    ] {
        assert_contains(&said, finding);
    }
    let _squatter = site.network.inside(|| UdpSocket::bind("0.0.0.0:69")).unwrap().unwrap();
    assert!(matches!(run("doctor"), (1, said) if said.contains("another program holds UDP 69")));

    assert!(
        matches!(run("check"), (0, said) if said.contains("10.77.0.0/16: leases 10.77.1.1-10.77.9.1"))
    );
    site.configure("known-only = true");
    assert!(
        matches!(run("check"), (1, said) if said.contains("rigboot.toml:4: unknown key `known-only`; did you mean `known_only`?"))
    );
}
