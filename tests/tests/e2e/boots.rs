//! Guests that boot well. A boot is slow, so each test asserts much.

use rigboot_lab::{Boot, Machine, MachineSpec, output_of};
use rigboot_tests::{
    Data, PATIENCE, Site, assert_contains, eventually, project_file, shared_builds, test_data,
};
use serde_json::{Value, json};

use crate::inventory::set_secret;

const AWKWARD: &str = r#"it's "50%" #1 $HOME \n é"#;

const DISKLESS_ON_ZRAM: &str = r#"
    [ -z "$(ls /sys/block | grep -Ev '^(loop|zram)' || true)" ]
    grep -F '[zstd]' /sys/block/zram0/comp_algorithm
    read -r before _ </sys/block/zram0/mm_stat
    seq 1000000 >/root/numbers && sync
    read -r after _ </sys/block/zram0/mm_stat
    [ $((after - before)) -gt 6000000 ]
    [ "$(systemctl is-system-running)" = running ]
    [ "$(date +%Y)" -gt 2001 ]
    [ "$(stat -c %a /run/rigboot/credentials.json /run/rigboot/agent.sock /tmp / | xargs)" = '600 600 1777 755' ]
"#;

const START_WATCHED_WORK: &str = r#"
    printf '[Service]\nExecStart=sleep infinity\n' >/run/systemd/system/miner.service
    systemctl add-wants --runtime rigboot-work.target miner.service
    systemctl start miner
    systemd-run sh -c 'until grep -q "frozen 1" /sys/fs/cgroup/system.slice/miner.service/cgroup.events
        do sleep 0.2; done; touch /run/was-frozen'
"#;

fn reached(node: &Value) -> Vec<&str> {
    let events =
        node["events"].as_array().unwrap().iter().filter(|event| event["outcome"] == "reached");
    let mut stages = Vec::from_iter(events.map(|event| event["stage"].as_str().unwrap()));
    stages.dedup();
    stages
}

fn assert_proved(node: &Value) {
    assert_eq!(reached(node), ["dhcp", "loader", "kernel", "root", "plugins", "ready", "proved"]);
    let proofs = node["proofs"].as_array().unwrap();
    assert!(proofs.iter().any(|proof| proof["device"] == "cpu"));
    assert!(proofs.iter().all(|proof| proof["verdict"] == "pass"), "{proofs:#?}");
}

/// Its last two rounds: one of speed, and one that fills 2% of the RAM.
fn assert_proved_space(node: &Value) {
    let proofs = node["proofs"].as_array().unwrap();
    let rounds = Vec::from_iter(proofs.iter().filter(|proof| proof["device"] == "space"));
    let [.., speed, memory] = rounds[..] else { panic!("{proofs:#?}") };
    assert!(speed["k"] == 15 && speed["operations_per_second"].as_f64().unwrap() > 0.0);
    let share = memory["memory_bytes"].as_f64().unwrap() / node["memory_bytes"].as_f64().unwrap();
    assert!((0.018..=0.02).contains(&share), "{memory:#}");
}

fn identity(site: &Site, guest: &Machine) -> String {
    site.run_in(
        guest,
        "hostname; cat /etc/machine-id; ssh-keygen -y -f /etc/ssh/ssh_host_ed25519_key",
    )
}

/// The example's worker runs, takes new settings without a reboot, and is seen to crash.
fn assert_operable(site: &Site, guest: &Machine) {
    let logs = || site.data.rigboot(&["node", "logs", "rig1"]);
    let wait_for_log = |text: &str| {
        assert!(
            eventually(PATIENCE / 5, || logs().contains(text).then_some(())).is_some(),
            "{}",
            logs()
        )
    };
    wait_for_log("rig1 works for pool, with a key of 5 bytes");
    site.run_in(
        guest,
        r#"
        [ "$(cat /etc/issue)" = 'rig1 of pool' ]
        [ "$(stat -c %a /run/rigboot/secrets /run/rigboot/secrets/pool-key | xargs)" = '700 600' ]
        [ "$(cat /sys/class/watchdog/watchdog0/state /proc/sys/kernel/panic | xargs)" = 'active 10' ]
    "#,
    );

    site.data
        .shell("rm -r config/files; echo 'ssh-ed25519 AAAAC3 second' >>config/authorized_keys");
    site.data.write("config/env/z.env", "POOL=other");
    set_secret(&site.data, &["pool-key", "--node", "rig1"], "the second");
    assert_eq!(site.node(guest.mac)["stale"], "apply");
    site.data.rigboot(&["node", "apply", "--group", "rack", "--restart", "my-worker"]);
    wait_for_log("rig1 works for other, with a key of 10 bytes");
    assert!(site.node(guest.mac)["stale"].is_null());
    site.run_in(guest, "grep Debian /etc/issue; [ $(grep -c ssh- .ssh/authorized_keys) = 2 ]; [ $(grep -c ^POOL= /etc/environment) = 1 ]");
    assert_contains(
        &site.data.refusal(&["node", "apply", "rig1", "--restart", "absent"]),
        "rig1: it has no unit absent",
    );

    let key = site.data.path("key").display().to_string();
    let kill = "for _ in 1 2 3; do until systemctl -q is-active my-worker; do sleep 1; done; systemctl kill my-worker; sleep 2; done; printf 'a\\033[2J'";
    assert_eq!(
        site.data.rigboot(&["node", "exec", "-i", &key, "--timeout", "300", "--all", "--", kill]),
        "rig1 (1)\n  a\\u{1b}[2J\n"
    );
    let node = site.wait_for_node(guest, |node| node["state"] == "degraded");
    assert_eq!(node["warnings"], json!(["my-worker.service is crash-looping"]));
}

#[test]
fn a_bios_node_boots_an_overlay_root_and_is_the_same_node_after_an_interrupted_second_boot() {
    let settings =
        "lease_seconds = 20\nrouter = '10.77.0.2'\ndns = ['10.77.0.3']\nntp = ['10.77.0.4']
        [[group]]\nname = 'rack'\nmacs = ['52:54:*']
        [[node]]\nmac = '52:54:00:00:00:01'\nname = 'rig1'\naddress = '10.77.0.5'";
    let mut site = Site::new(Data::new("bios"), settings);
    site.data.rigboot(&["plugin", "build", &test_data("everything")]);
    site.data.write(
        "config/env/site.env",
        format!("\u{feff}AWKWARD='{AWKWARD}' # quoted\r\nSCOPE=all\r\nPOOL=pool"),
    );
    site.data.write(
        "config/env/groups/rack.sh",
        "SCOPE=group\nWORKER=\"$POOL/$(hostname)\"\nROWS='a\nb'",
    );
    site.data.write("config/env/nodes/rig1.env", "SCOPE=node");
    site.data.write("config/env/nodes/52-54-00-00-00-09.env", "SCOPE=another node");
    site.data.rigboot(&["plugin", "build", &project_file("examples/worker").display().to_string()]);
    site.data.write("config/files/groups/rack/etc/issue.j2", "{{ node }} of {{ env.POOL }}");
    site.start_head();
    set_secret(&site.data, &["pool-key", "--group", "rack"], "first");
    let spec = MachineSpec::new(1, Boot::Bios);
    let guest = site.power_on(&spec);
    let node = site.wait_for_stage(&guest, "proved");
    assert_proved(&node);
    assert_eq!((&node["address"], &node["gpus"]), (&json!("10.77.0.5"), &json!([])));

    site.run_in(&guest, DISKLESS_ON_ZRAM);
    site.run_in(
        &guest,
        r#"
        [ "$(findmnt -no FSTYPE /)" = overlay ]
        [ "$(findmnt -no SOURCE /run/initramfs/writable)" = /dev/zram0 ]
        [ ! -e /usr/lib/firmware/amdgpu ]
        [ -z "$(modinfo amdgpu || true)" ]
        [ "$(ip -4 route show default | cut -d ' ' -f 3 | sort -u)" = 10.77.0.2 ]
        grep -x 'nameserver 10.77.0.3' /etc/resolv.conf
        timedatectl show-timesync | grep -x LinkNTPServers=10.77.0.4
        sshd -T | grep -x 'authenticationmethods publickey'
        grep '^root:[*!]' /etc/shadow
        grep -x "WORKER='pool/rig1'" /etc/environment
    "#,
    );
    site.run_in(&guest, &std::fs::read_to_string(test_data("everything/check.sh")).unwrap());
    // The unit that wrote the last of these waits for the proof.
    for listing in ["env -0", "env -i bash --login -c 'env -0'", "cat /run/work-environment"] {
        let variables = output_of(&mut site.ssh(&guest, listing)).unwrap();
        for wanted in [
            &format!("AWKWARD={AWKWARD}"),
            "SCOPE=node",
            "WORKER=pool/rig1",
            "ROWS=a\nb",
            "RIGBOOT_GROUP=rack",
        ] {
            assert!(
                variables.split('\0').any(|entry| entry == wanted),
                "{listing}: {wanted:?} in {variables:?}"
            );
        }
    }
    let first = identity(&site, &guest);
    assert!(first.starts_with("rig1\n"), "{first}");

    assert_operable(&site, &guest);

    let expiry = || {
        let database = rusqlite::Connection::open(site.data.path("state/rigboot.db")).unwrap();
        database.query_one("SELECT expires_s FROM leases", [], |row| row.get::<_, u64>(0)).unwrap()
    };
    let earlier = expiry();
    eventually(PATIENCE, || (expiry() > earlier).then_some(())).expect("the lease is not renewed");
    site.kill_head();
    std::thread::sleep(std::time::Duration::from_secs(30));
    let ssh_port = site.network.inside(|| std::net::TcpStream::connect("10.77.0.5:22")).unwrap();
    ssh_port.expect("the node gave up its address when its lease ended");
    site.start_head();
    let again = site.wait_for_node(&guest, |node| node["online"] == true);
    assert_eq!(again["proofs"], node["proofs"]);

    drop(guest);
    let guest = site.power_on(&spec);
    site.wait_for_console(&guest, "Linux version");
    site.kill_head();
    site.wait_for_console(&guest, "rigboot: waiting for ");
    site.start_head();
    assert_proved(&site.wait_for_stage(&guest, "proved"));
    assert_eq!(identity(&site, &guest), first);
    site.run_in(&guest, "[ ! -e /root/numbers ]");
}

#[test]
fn a_uefi_node_boots_a_zram_root_from_its_second_nic_and_gets_the_driver_for_its_card() {
    let settings = "[proof.space]\nk = 15\nmemory_percent = 2\nanswer_seconds = 30
        [[group]]\nname = 'copied'\nmacs = ['52:54:00:00:00:02']\nroot = 'zram'";
    let mut site = Site::new(Data::new("uefi"), settings);
    site.data.rigboot(&["plugin", "build", "pos-worker"]);
    site.start_head();
    let unplugged_nic =
        ["-device", "e1000,addr=0x3,romfile=,mac=52:54:00:00:01:02"].map(String::from).into();
    let guest = site.power_on(&MachineSpec {
        amd_display: true,
        extra_qemu_args: unplugged_nic,
        ..MachineSpec::new(2, Boot::UefiPxe)
    });
    let node = site.wait_for_stage(&guest, "proved");
    assert_proved(&node);
    assert_proved_space(&node);
    assert_contains(&node["events"].to_string(), "fetched snponly.efi by TFTP");
    assert_eq!(
        (&node["gpus"][0]["id"], &node["gpus"][0]["without_driver"]),
        (&json!("1002:5046"), &json!(true))
    );
    assert_contains(&site.data.rigboot(&["node", "list"]), "1 of 1 GPUs without a driver");
    assert_contains(
        &site.data.rigboot(&["node", "show", "rig-525400000002"]),
        "plugin amdgpu: for PCI device 1002:5046",
    );

    site.run_in(&guest, DISKLESS_ON_ZRAM);
    site.run_in(
        &guest,
        r#"
        [ "$(findmnt -no SOURCE /)" = /dev/zram0 ]
        [ -z "$(losetup --all)" ]
        [ -d /sys/firmware/efi ]
        [ "$(hostname)" = rig-525400000002 ]
        [ "$(ip -o link | grep -c link/ether)" = 2 ]
        modprobe amdgpu
        [ -d /sys/module/amdgpu ]
        [ ! -e /usr/lib/firmware/amdgpu/polaris10_smc.bin ]
        dpkg -l firmware-amd-graphics | grep '^ii'
        [ "$(dpkg -l | grep -c libllvm)" = 0 ]
        { systemd-run --scope -p MemoryMax=50M rigboot-pos bench 2>&1 || true; } | grep 'does not fit'

        # Filling the root with what will not compress ends in ENOSPC, and deleting frees the RAM.
        held() { sync; awk '{ print $3 }' /sys/block/zram0/mm_stat; }
        before=$(held)
        head -c 1M /dev/urandom >/run/noise
        while cat /run/noise /run/noise /run/noise /run/noise >>/root/fill 2>/run/error; do :; done
        grep 'No space left' /run/error
        [ "$(held)" -gt $((before + 100000000)) ]
        rm /root/fill
        [ "$(held)" -lt $((before + 5000000)) ]
        echo recovered >/root/after
    "#,
    );

    site.run_in(&guest, START_WATCHED_WORK);
    assert_contains(&site.data.rigboot(&["node", "prove", "rig-525400000002"]), "plots/s");
    site.run_in(&guest, "[ -e /run/was-frozen ]");
    let await_work = |state: &str| {
        let test = format!("systemctl show miner | grep -qx {state}");
        site.run_in(&guest, &format!("timeout 120 sh -c 'until {test}; do sleep 1; done'"))
    };
    await_work("FreezerState=running");
    site.configure(&format!("{settings}\ngpus = 1"));
    let refused =
        || output_of(&mut site.data.command(&["node", "prove", "rig-525400000002"])).err();
    assert_contains(&eventually(PATIENCE, refused).unwrap().to_string(), "1 of 1 GPUs missing");
    await_work("ActiveState=inactive");
}

#[test]
fn the_exported_image_boots_to_a_login_with_no_head_and_opens_a_shell_where_asked() {
    let site = Site::new(Data::empty("headless"), "");
    shared_builds().rigboot(&["image", "build", "--out", &site.data.0.display().to_string()]);
    let (kernel, initramfs) = (site.data.path("vmlinuz"), site.data.path("initramfs"));
    let size = kernel.metadata().unwrap().len() + initramfs.metadata().unwrap().len();
    assert!(size <= 85_000_000, "{size} bytes");
    assert!(site.data.path("manifest.json").exists());

    let arguments = "console=ttyS0 quiet rigboot.break=root,systemd".into();
    let mut guest =
        site.power_on(&MachineSpec::new(3, Boot::Kernel { kernel, initramfs, arguments }));
    for (prompt, command, answer) in [
        ("~ # ", "ls /*.squashfs; exit", "/root.squashfs"),
        (
            "root@(none):/# ",
            "echo $(findmnt -no FSTYPE /)-root; passwd -d root; exit",
            "overlay-root",
        ),
        ("rigboot login: ", "root", "root@rigboot:~# "),
        (
            "root@rigboot:~# ",
            "echo state-$(systemctl is-system-running --wait)-$(systemctl is-active ssh)",
            "state-running-active",
        ),
    ] {
        site.wait_for_console(&guest, prompt);
        guest.console.type_line(command).unwrap();
        site.wait_for_console(&guest, answer);
    }
}
