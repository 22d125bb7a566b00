//! Guests under each firmware and on each kind of network. Most are left to `make test-full`.

use std::fs;

use rigboot_formats::command::output_of;
use rigboot_lab::{Boot, Machine, MachineSpec};
use rigboot_tests::routers::{RELAYED, start_relay, start_router};
use rigboot_tests::{Data, Site, assert_contains, wait_until};

#[track_caller]
fn assert_ready_by(site: &Site, guest: &Machine, event: &str) {
    assert_contains(&site.wait_for_stage(guest, "ready")["events"].to_string(), event);
}

/// Waits until the guest has reported this many failed attempts on its console.
#[track_caller]
fn wait_for_attempts(guest: &Machine, message: &str, count: usize) {
    wait_until(&format!("the console shows {message:?} {count} times"), || {
        guest.console.log().matches(message).count() >= count
    });
}

#[test]
fn secure_boot_refuses_ipxe_and_then_boots_through_shim_and_grub() {
    let site = Site::start(
        "secure-boot",
        r#"[[group]]
        name = "all"
        macs = ["52:54:*"]
        kernel_args = 'memmap=64K$0x18690000 acpi_osi="Windows 2020" test.list=a;b#'"#,
    );
    let spec = MachineSpec::new(1, Boot::SecureBoot);
    let guest = site.power_on(&spec);
    site.wait_for_console(&guest, "Access Denied");
    drop(guest);
    let guest = site.power_on(&spec);
    assert_ready_by(&site, &guest, "GRUB is loading release 1");
    site.run_in(
        &guest,
        "grep -F '[integrity]' /sys/kernel/security/lockdown; echo last words | systemd-cat",
    );

    assert_contains(
        &site.run_in(&guest, "cat /proc/cmdline"),
        r#" memmap=64K$0x18690000 "acpi_osi=Windows 2020" test.list=a;b#"#,
    );

    let logs = || site.data.rigboot(&["node", "logs", &guest.mac.to_string()]);
    site.wait_for_node(&guest, |_| logs().contains("last words"));
    for line in
        ["head    fetched shimx64.efi by TFTP", "kernel  [    0.000000] Linux version", "journal ["]
    {
        assert_contains(&logs(), line);
    }
}

#[test]
#[ignore = "slow; make test-full runs it"]
fn uefi_http_boot_reaches_ready_through_a_relay() {
    let site = Site::start("relayed-http", RELAYED);
    let (rack, _relay) = start_relay(&site);
    let guest =
        Machine::power_on(&rack, &MachineSpec::new(1, Boot::UefiHttp), &site.data.0).unwrap();
    assert_ready_by(&site, &guest, "fetched snponly.efi by HTTP");
    assert_eq!(site.node(guest.mac)["address"], "10.78.0.10");
    assert_contains(&site.data.rigboot(&["node", "logs", &guest.mac.to_string()]), "kernel  [");
}

#[test]
#[ignore = "slow; make test-full runs it"]
fn bios_and_uefi_reach_ready_beside_dnsmasq() {
    let mut site = Site::new(Data::new("proxied"), "proxy = true");
    let _router = start_router(&site);
    site.start_head();
    site.data.rigboot(&["node", "approve", "52:54:00:00:00:01", "52:54:00:00:00:02"]);
    for guest in [MachineSpec::new(1, Boot::Bios), MachineSpec::new(2, Boot::UefiPxe)]
        .map(|spec| site.power_on(&spec))
    {
        assert_ready_by(&site, &guest, " has 10.77.9.");
    }
}

#[test]
#[ignore = "slow; make test-full runs it"]
fn secure_boot_reaches_its_kernel_by_http_and_beside_dnsmasq() {
    let no_pxe = [4, 6].map(|version| {
        ["-fw_cfg".into(), format!("name=opt/org.tianocore/IPv{version}PXESupport,string=n")]
    });
    for (name, proxy, extra_qemu_args) in
        [("secure-http", false, no_pxe.concat()), ("secure-proxy", true, vec![])]
    {
        let mut site = Site::new(
            Data::new(name),
            &format!("proxy = {proxy}\n[[node]]\nmac = '52:54:00:00:00:01'\nloader = 'shim'"),
        );
        let _router = proxy.then(|| start_router(&site));
        site.start_head();
        let guest = site
            .power_on(&MachineSpec { extra_qemu_args, ..MachineSpec::new(1, Boot::SecureBoot) });
        assert_contains(
            &site.wait_for_stage(&guest, "kernel")["events"].to_string(),
            "GRUB is loading",
        );
    }
}

#[test]
#[ignore = "slow; make test-full runs it"]
fn uefi_pxe_reaches_ready_with_five_percent_of_packets_lost() {
    let site = Site::start("lossy", "");
    let lose = |hook| {
        format!(
            "chain {hook} {{ type filter hook {hook} priority 0; numgen random mod 100 < 5 counter drop; }};"
        )
    };
    output_of(site.network.command("nft").arg(format!(
        "table bridge loss {{ {} {} }}",
        lose("prerouting"),
        lose("postrouting")
    )))
    .unwrap();
    assert_ready_by(
        &site,
        &site.power_on(&MachineSpec::new(1, Boot::UefiPxe)),
        "fetched snponly.efi",
    );
    let rules = site.network.run("nft list ruleset").unwrap();
    assert_eq!(rules.matches("counter packets").count(), 2, "{rules}");
    assert!(!rules.contains("packets 0 "), "{rules}");
}

#[test]
#[ignore = "slow; make test-full runs it"]
fn undionly_outlasts_a_missing_kernel_and_linux_a_port_that_spanning_tree_blocks() {
    let site = Site::start("undionly", "[[node]]\nmac = '52:54:00:00:00:01'\nloader = 'undionly'");
    let kernel = site.data.blob_path(&site.data.manifest("images/default")["kernel"]);
    let aside = site.data.path("aside");
    fs::rename(&kernel, &aside).unwrap();
    let guest = site.power_on(&MachineSpec::new(1, Boot::Bios));
    site.wait_for_node(&guest, |node| {
        node["events"].to_string().contains("iPXE failed with error 0x")
    });
    // iPXE pauses for 3 s between attempts, so these last longer than its timeout of a minute.
    wait_for_attempts(&guest, "Rigboot: waiting for the head", 22);
    fs::rename(&aside, &kernel).unwrap();

    site.wait_for_console(&guest, "Linux version");
    site.network.run(&format!("ip link set {} nomaster", guest.port)).unwrap();
    // An attempt lasts 12 s, so these last longer than the minute for which a switch may block.
    wait_for_attempts(&guest, "rigboot: waiting for DHCP on eth0", 6);
    site.network.run(&format!("ip link set {} master lab0", guest.port)).unwrap();
    assert_ready_by(&site, &guest, "fetched undionly.kpxe by TFTP");
}

#[test]
#[ignore = "slow; make test-full runs it"]
fn a_root_too_big_for_the_ram_stops_with_both_numbers() {
    let site = Site::start("small", "[[node]]\nmac = '52:54:00:00:00:01'\nroot = 'zram'");
    let guest = site.power_on(&MachineSpec { memory_mb: 384, ..MachineSpec::new(1, Boot::Bios) });
    let node = site.wait_for_node(&guest, |node| node["problem"].is_string());
    let problem = node["problem"].as_str().unwrap();
    assert!(
        problem.starts_with("the root: it needs 2")
            && problem.contains(" MB of RAM, and this node has "),
        "{problem}"
    );
}
