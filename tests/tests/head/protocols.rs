//! The head's DHCP, TFTP and HTTP against real clients.

use std::fs;
use std::net::UdpSocket;

use rigboot_formats::command::output_of;
use rigboot_tests::node::SimulatedNode;
use rigboot_tests::{
    Data, HEAD_ADDRESS, Site, TIMEOUT, assert_contains, failure_of, wait_for_text,
};

#[test]
fn each_firmware_is_told_its_loader_and_leases_outlive_a_killed_head() {
    let mut site = Site::start_with_filler(
        "dhcp",
        "range = '10.77.1.1-10.77.1.9'\nrouter = '10.77.0.2'\ndns = ['10.77.0.3']\nntp = ['10.77.0.4']",
    );
    let linux = SimulatedNode::join(&site, 1, &[]);
    let options = ["ip", "subnet", "router", "dns", "ntpsrv", "boot_file"]
        .map(|name| linux.lease_option(name).unwrap_or("-"));
    assert_eq!(options, ["10.77.1.1", "255.255.0.0", "10.77.0.2", "10.77.0.3", "10.77.0.4", "-"]);
    for (number, class, architecture, file) in [
        (2, "PXEClient", 0, "undionly.kpxe"),
        (3, "PXEClient", 9, "snponly.efi"),
        (4, "HTTPClient", 16, "http://10.77.0.1:8470/boot/v1/loaders/snponly.efi"),
    ] {
        let firmware = SimulatedNode::firmware(&site, number, class, architecture);
        assert_eq!(firmware.lease_option("boot_file"), Some(file));
        assert_eq!(firmware.lease_option("siaddr"), Some(HEAD_ADDRESS));
    }
    let arm = SimulatedNode::firmware(&site, 5, "PXEClient", 11);
    assert_eq!(arm.lease_option("boot_file"), None);
    assert_contains(
        &site.data.rigboot(&["node", "list"]),
        "ARM firmware asked to boot, and images are for x86-64 only",
    );
    assert!(!site.lists_node(linux.mac), "a machine that never tried to boot is no node");

    site.kill_head();
    drop((linux, arm));
    site.start_head();
    assert_eq!(
        [6, 1].map(|number| SimulatedNode::join(&site, number, &[]).address.to_string()),
        ["10.77.1.6", "10.77.1.1"]
    );
    assert!(site.head.take().unwrap().stop().unwrap().success(), "SIGTERM is a clean end");
}

#[test]
fn tftp_serves_a_real_client_with_and_without_options() {
    let site = Site::start_with_filler("tftp", "");
    let client = SimulatedNode::firmware(&site, 1, "PXEClient", 7);
    let loader = site.data.loader("snponly.efi");
    let copy = site.data.path("copy").display().to_string();
    let atftp = |options: &[&str]| {
        let mut atftp = client.host.command("atftp");
        output_of(atftp.args(options).args([
            "--get",
            "-r",
            "snponly.efi",
            "-l",
            &copy,
            HEAD_ADDRESS,
        ]))
        .unwrap();
        fs::read(&copy).unwrap()
    };
    assert!(atftp(&[]) == loader);
    assert!(atftp(&["--option", "blksize 65464", "--option", "windowsize 8"]) == loader);
}

#[test]
fn tftp_serves_firmware_that_probes_and_reuses_its_port() {
    let site = Site::start_with_filler("tftp-firmware", "");
    let client = SimulatedNode::firmware(&site, 1, "PXEClient", 7);
    let loader = site.data.loader("snponly.efi");
    let socket = client.host.inside(|| UdpSocket::bind("0.0.0.0:0")).unwrap().unwrap();
    socket.set_read_timeout(Some(TIMEOUT / 10)).unwrap();
    let ask = |request: &[u8]| {
        socket.send_to(request, (HEAD_ADDRESS, 69)).unwrap();
        let mut reply = [0; 1500];
        let (length, from) = socket.recv_from(&mut reply).unwrap();
        (reply[..length].to_vec(), from)
    };
    let (probe, transfer) = ask(b"\0\x01snponly.efi\xff\0octet\0tsize\x000\0\0");
    assert_eq!(probe, format!("\0\x06tsize\0{}\0", loader.len()).as_bytes());
    socket.send_to(b"\0\x05\0\x08\0", transfer).unwrap();
    assert_eq!(ask(b"\0\x01\\snponly.efi\0octet\0").0[4..], loader[..512]);
    // The transfer above is left hanging, and must not block its port.
    assert_eq!(ask(b"\0\x01../../state/keys/signing.key\0octet\0").0[..4], [0, 5, 0, 1]);
    assert_eq!(ask(b"\0\x02snponly.efi\0octet\0").0[..4], [0, 5, 0, 2]);

    // The only block is never acknowledged, as when the network loses that ACK.
    assert_eq!(ask(b"\0\x01autoexec.ipxe\0octet\0").0[..4], [0, 3, 0, 1]);
    wait_for_text("fetched autoexec.ipxe by TFTP", || site.node(client.mac)["events"].to_string());
}

#[test]
fn http_serves_what_is_released_with_head_and_ranges_and_nothing_else() {
    let site = Site::start_with_filler("http", "");
    let client = SimulatedNode::join(&site, 1, &[]);
    let kernel = &site.data.manifest("images/default")["kernel"];
    let path =
        |blob: &serde_json::Value| format!("/boot/v1/blobs/{}", blob["hash"].as_str().unwrap());
    assert_contains(
        &client.curl(&["--head"], &path(kernel)),
        &format!("\r\nContent-Length: {}\r\n", kernel["size"]),
    );
    let part = site.data.path("part").display().to_string();
    client.curl(&["--range", "514-517", "--output", &part], &path(kernel));
    assert_eq!(fs::read(part).unwrap(), fs::read(site.data.blob_path(kernel)).unwrap()[514..=517]);
    assert_contains(
        &client.script(),
        &format!("{} initrd=stage1 BOOTIF=01-02-00-00-00-00-01 ", path(kernel)),
    );

    let recipe =
        site.data.write("draft.toml", "name = 'draft'\nversion = '1'\ndelete = ['/etc/motd']");
    let unreleased = site.data.json(&["plugin", "build", &recipe]);
    for (path, status) in [
        (path(&unreleased["archive"]).as_str(), "404"),
        ("/boot/v1/blobs/../../../state/keys/signing.key", "404"),
        ("/boot/v1/loaders/..%2f..%2fstate%2frigboot.db", "404"),
        ("/boot/v1/scripts/ipxe/02-00-00-00-00-02", "403"),
        ("/api/v1/nodes", "404"),
    ] {
        assert_eq!(
            client.curl(&["--output", "/dev/null", "--write-out", "%{http_code}"], path),
            status,
            "{path}"
        );
    }
}

#[test]
fn a_new_head_says_what_it_lacks() {
    let mut site = Site::new(Data::empty("new-head"), "");
    fs::remove_dir_all(site.data.path("config")).unwrap();
    assert_contains(&site.data.refusal(&["node", "list"]), "no head is serving");
    let complaint = failure_of(&mut site.command(&["serve"]));
    assert_contains(
        &complaint,
        "name the interface that faces the nodes; this machine has lab0 (10.77.0.1/16)",
    );

    let serve = ["serve", "--interface", "lab0", "--range", "10.77.3.3-10.77.3.4"];
    site.start_head_as(&mut site.command(&serve));
    site.wait_for_log("nobody can log in to the nodes");
    assert_contains(&failure_of(&mut site.command(&serve)), "another head is already serving");
    let firmware = SimulatedNode::firmware(&site, 1, "PXEClient", 0);
    assert_eq!(firmware.lease_option("ip"), Some("10.77.3.3"));
    assert_contains(&site.data.rigboot(&["node", "list"]), "no release is promoted");
}

#[test]
fn an_edit_applies_while_serving_and_a_faulty_one_leaves_the_last_good() {
    let site = Site::start_with_filler("reload", "");
    site.configure("[[node]]\nmac = '02-00-00-00-00-01'\nname = 'Renamed'\naddress = '10.77.0.7'");
    site.wait_for_log("configuration applied");
    site.configure("[[node]]\nmac = '02-00-00-00-00-01'\nadress = '10.77.0.8'");
    let fault = "rigboot.toml:6: unknown key `adress`; did you mean `address`?";
    site.wait_for_log(fault);
    let client = SimulatedNode::join(&site, 1, &[]);
    assert_eq!(client.lease_option("ip"), Some("10.77.0.7"));
    assert_eq!(site.node(client.mac)["name"].as_str(), Some("renamed"));
    assert_contains(&site.data.messages(&["node", "list"]), fault);
}
