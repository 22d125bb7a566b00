//! Guests with the NICs, switches and mainboards of real racks.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use rigboot_formats::Mac;
use rigboot_formats::command::output_of;
use rigboot_lab::{Boot, Machine, MachineSpec, Network, Process};
use rigboot_tests::switch_port::{self, Direction, udp_in};
use rigboot_tests::{Checks, Data, Site, assert_contains, wait_for_text, wait_until};

fn words(line: &str) -> Vec<String> {
    line.split_whitespace().map(String::from).collect()
}

fn events(site: &Site, guest: &Machine) -> String {
    site.wait_for_stage(guest, "ready")["events"].to_string()
}

/// The port blocks from the loader's first request until `is_blocking` is cleared.
fn block_after_the_loader(site: &Site, spec: &mut MachineSpec, is_blocking: Arc<AtomicBool>) {
    let (mut has_loader, mut has_blocked) = (false, false);
    switch_port::interpose(&site.data, spec, move |_, frame| {
        match udp_in(&frame) {
            Some((69, _)) => has_loader = true,
            Some((67, _)) if has_loader && !std::mem::replace(&mut has_blocked, true) => {
                is_blocking.store(true, Ordering::Relaxed)
            }
            _ => {}
        }
        (!is_blocking.load(Ordering::Relaxed)).then_some(frame)
    });
}

fn logs_in_at_the_console_alone(site: &Site, guest: &mut Machine) {
    let secret = ["console-password", "--all"];
    let hash = site.data.shell("openssl passwd -6 'rack 7'");
    site.data.set_secret(&secret, &hash);
    site.data.rigboot(&["node", "apply", "rig1"]);
    site.wait_for_console(guest, "State: proved, and takes work");
    assert_contains(
        &guest.console.log().replace('\r', ""),
        "Rigboot node rig1\nAddress: 10.77.0.10\n",
    );
    guest.console.type_line("root").unwrap();
    site.wait_for_console(guest, "Password:");
    guest.console.type_line("rack 7").unwrap();
    site.wait_for_console(guest, "root@rig1:~#");

    // If `su` asks for the password, it does so on a terminal, and drops what was typed before.
    let su = "script --quiet --command 'setpriv --reuid=nobody su --command=id' /dev/null \
        < <(sleep 5; echo 'rack 7')";
    assert_contains(&site.run_in(guest, su), "Authentication failure");
    site.data.rigboot(&[&["secret", "remove"][..], &secret].concat());
    site.data.rigboot(&["node", "apply", "rig1"]);
    site.run_in(guest, "grep '^root:[*]:' /etc/shadow");
}

#[test]
fn a_bios_rig_outlasts_a_blocked_port_and_gets_what_its_board_needs() {
    let entry = "[[node]]\nname = 'rig1'\nmac = '52:54:00:00:00:01'\nloader = 'undionly'";
    let site = Site::start("blocked-port", entry);
    // This board has no watchdog, a BMC, and a processor for which Intel has microcode.
    let board = "-machine pc -device ipmi-bmc-sim,id=bmc -device isa-ipmi-kcs,bmc=bmc
        -cpu qemu64,vendor=GenuineIntel,family=6,model=158,stepping=9";
    let mut spec = MachineSpec {
        nic: "e1000e",
        extra_qemu_args: words(board),
        ..MachineSpec::new(1, Boot::Bios)
    };
    let is_blocking = Arc::new(AtomicBool::new(false));
    block_after_the_loader(&site, &mut spec, is_blocking.clone());
    let mut guest = site.power_on(&spec);
    // Each attempt lasts over 15 s.
    wait_until("the loader has tried twice", || {
        guest.console.log().matches("and trying again").count() >= 2
    });
    is_blocking.store(false, Ordering::Relaxed);
    let events = events(&site, &guest);

    let mut checks = Checks::default();
    checks.run("the loader's syslog", || {
        assert_contains(&site.data.rigboot(&["node", "logs", "rig1"]), " loader  ");
    });
    checks.run("microcode", || assert_contains(&events, "the kernel was given microcode"));
    checks.run("driver packs", || {
        assert_eq!(events.matches("driver pack ").count(), 1, "{events}");
        site.run_in(&guest, "test -c /dev/ipmi0; ! modinfo mlx5_core");
    });
    checks.run("softdog", || {
        site.wait_for_node(&guest, |node| node["watchdog"] == "Software Watchdog");
    });
    checks.run("the console", || logs_in_at_the_console_alone(&site, &mut guest));
    checks.run("poweroff", || {
        assert_contains(&site.data.rigboot(&["node", "show", "rig1"]), "not armed");
        assert_contains(
            &site.data.refusal(&["node", "poweroff", "rig1"]),
            "cannot switch rig1 on again",
        );
        site.data.rigboot(&["node", "poweroff", "rig1", "--yes"]);
        site.wait_for_node(&guest, |node| node["state"] == "off");
    });
}

#[test]
fn the_loader_hashes_a_download_and_comes_with_its_source() {
    let data = Data::new("loader-hash");
    std::fs::write(data.path("undionly.kpxe"), data.loader("undionly.kpxe")).unwrap();
    std::fs::write(data.path("source.tar.xz"), data.loader("ipxe-source.tar.xz")).unwrap();
    let listing = data.shell("tar --list --file source.tar.xz");
    for name in ["ipxe/COPYING.GPLv2", "ipxe/rigboot/build.sh", "ipxe/src/hci/commands/sha256sum.c"]
    {
        assert_contains(&listing, name);
    }
    // The NIC's own iPXE lacks the command, and so starts ours, which gets the same script.
    data.write("script", "#!ipxe\nsha256sum --set sum source.tar.xz || chain undionly.kpxe\necho sum=${sum}\nshell\n");
    let network = Network::new(None).unwrap();
    let mut qemu = network.command("qemu-system-x86_64");
    qemu.current_dir(&data.0).args(words(
        "-nodefaults -accel tcg -display none -serial stdio -machine q35,graphics=off
        -netdev user,id=cable,restrict=on,tftp=.,bootfile=script -device virtio-net-pci,netdev=cable,bootindex=1",
    ));
    let guest = Process::start(&mut qemu, &data.path("console.log")).unwrap();
    let sum = data.shell("sha256sum source.tar.xz");
    wait_for_text(&format!("sum={}", &sum[..64]), || guest.log());
}

#[test]
#[ignore = "slow; make test-full runs it"]
fn an_rtl8139_boots_on_a_tagged_vlan_with_long_enough_requests_and_reports_a_slow_download() {
    let entry = "[[node]]\nmac = '52:54:00:00:00:01'\nvlan = 100\nlink_mbit = 100";
    let site = Site::start("vlan", entry);
    let mut spec = MachineSpec { nic: "rtl8139", ..MachineSpec::new(1, Boot::Bios) };
    const TAG: [u8; 4] = [0x81, 0, 0, 100];
    let requests = Arc::new(Mutex::new(Vec::new()));
    let (seen, mut is_tagged) = (requests.clone(), false);
    // The port is untagged for the firmware, which has no VLAN here, and only tagged for Linux.
    switch_port::interpose(&site.data, &mut spec, move |direction, mut frame| {
        if direction == Direction::ToGuest {
            frame.splice(12..12, TAG.into_iter().filter(|_| is_tagged));
        } else if frame[12..16] == TAG {
            is_tagged = true;
            frame.drain(12..16);
            seen.lock().unwrap().extend(
                udp_in(&frame).filter(|(port, _)| *port == 67).map(|(_, request)| request.len()),
            );
        } else if is_tagged {
            return None;
        }
        Some(frame)
    });
    let guest = site.power_on(&spec);
    site.network.shape(&guest.port, 12_000_000).unwrap();
    site.wait_for_stage(&guest, "kernel");
    let of_stage1 = requests.lock().unwrap().clone();
    assert!(of_stage1.len() >= 2 && of_stage1.iter().all(|&bytes| bytes >= 300), "{of_stage1:?}");
    let events = events(&site, &guest);
    assert_contains(&events, "boot.100 has 10.77.0.10/16");
    assert_contains(&events, "still fetching the root");
    site.run_in(&guest, "networkctl status boot.100 | grep 'routable (.*configured'");
    let node = site.wait_for_node(&guest, |node| node["stage"] == "proved");
    assert_eq!((&node["nic_mbps"], &node["state"]), (&100.into(), &"up".into()), "{node:#}");
    assert_contains(&site.data.rigboot(&["node", "logs", &guest.mac.to_string()]), "kernel  [");
}

#[test]
#[ignore = "slow; make test-full runs it"]
fn a_vmxnet3_boots_under_bios_with_ipxes_own_driver() {
    let site = Site::start("vmxnet3", "[[node]]\nmac = '52:54:00:00:00:01'\nloader = 'ipxe'");
    let guest = site.power_on(&MachineSpec { nic: "vmxnet3", ..MachineSpec::new(1, Boot::Bios) });
    assert_contains(&events(&site, &guest), "fetched ipxe.pxe by TFTP");
}

#[test]
#[ignore = "slow; make test-full runs it"]
fn a_server_with_three_nics_boots_through_ipxe_efi_and_sets_up_a_bond_and_a_further_port() {
    let settings = "[[group]]\nname = 'row'
        interfaces.boot.bond = ['enp0s17']
        interfaces.enp0s18 = { address = '10.88.0.0/16', mtu = 9000 }
        interfaces.storage = { vlan = 7, on = 'enp0s18', address = '10.89.0.0/24' }
        interfaces.ib9.address = '10.90.0.0/24'
        [[node]]\nmac = ['52:54:00:00:00:02', '52:54:00:00:00:01']\ngroup = 'row'\nloader = 'ipxe'";
    let site = Site::start("three-nics", settings);
    let fabric = site.neighbour(Mac([2, 0, 0, 0, 0, 9]));
    fabric.run("ip address add 10.88.9.9/16 dev eth0").unwrap();
    let mut spec = MachineSpec::new(1, Boot::UefiPxe);
    for (number, model) in [(1, "e1000e"), (2, "vmxnet3")] {
        let tap = site.network.add_tap().unwrap();
        spec.extra_qemu_args.extend(words(&format!(
            "-netdev tap,id={tap},ifname={tap},script=no,downscript=no
            -device {model},netdev={tap},mac=52:54:00:00:00:0{},addr=0x1{number},romfile=",
            number + 1
        )));
    }
    let guest = site.power_on(&spec);
    assert_contains(&events(&site, &guest), "fetched ipxe.efi by TFTP");
    site.run_in(
        &guest,
        "ip address show boot | grep -F 10.77.0.10/16
        [ $(wc -w </sys/class/net/boot/bonding/slaves) = 2 ]
        ip -details address show storage | grep -A9 '802.1Q id 7' | grep -F 10.89.0.10/24
        [ $(cat /sys/class/net/enp0s18/mtu) = 9000 ]
        ping -c1 -I 10.88.0.10 10.88.9.9
        ip link set enp0s16 down",
    );
    wait_until("the bond's other port carries the boot network", || {
        output_of(&mut site.ssh(&guest, "true")).is_ok()
    });
    site.wait_for_node(&guest, |node| {
        node["warnings"].to_string().contains("it has no interface ib9")
    });
    assert_eq!(site.data.json(&["node", "list"]).as_array().unwrap().len(), 1);
}
