//! Guests that boot well. A boot is slow, so many checks share each one.

use std::net::{TcpStream, UdpSocket};

use dhcproto::Decodable;
use dhcproto::v4::{Message, MessageType};
use rigboot_formats::command::output_of;
use rigboot_lab::{Boot, Machine, MachineSpec};
use rigboot_tests::{
    Checks, Data, Site, TIMEOUT, assert_contains, eventually, outputs_of, project_file,
    shared_builds, test_data, wait_for_text, wait_until,
};
use serde_json::{Value, json};

const AWKWARD: &str = r#"it's "50%" #1 $HOME \n é"#;

const DISKLESS_ON_ZRAM: &str = r#"
    disks=$(find /sys/block -mindepth 1 ! -name 'loop*' ! -name 'zram*')
    [ -z "$disks" ]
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

/// The last two rounds must be one of speed, and one that fills 2% of the RAM.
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

const RIG1_SETTINGS: &str =
    "lease_seconds = 20\nrouter = '10.77.0.2'\ndns = ['10.77.0.3']\nntp = ['10.77.0.4']
    [[group]]\nname = 'rack'\nmacs = ['52:54:*']
    [[node]]\nmac = '52:54:00:00:00:01'\nname = 'rig1'\naddress = '10.77.0.5'
    kernel_args = 'memmap=64K$0x18690000 acpi_osi=\"Windows 2020\" test.list=a;b test.words=\"a  ; #b\"'";

/// Each check has a name, and a script for the guest.
const RIG1_SCRIPTS: [(&str, &str); 9] = [
    (
        "its kernel has the arguments as they are written",
        r#"
        grep -F 'memmap=64K$0x18690000 acpi_osi="Windows 2020" test.list=a;b test.words="a  ; #b"' /proc/cmdline
        grep -i '^18690000-1869ffff : reserved' /proc/iomem"#,
    ),
    ("a link has enabled its unit", "systemctl is-active linked"),
    ("it is diskless, and writes to zram", DISKLESS_ON_ZRAM),
    (
        "its root is an overlay",
        r#"
        [ "$(findmnt -no FSTYPE /)" = overlay ]
        [ "$(findmnt -no SOURCE /run/initramfs/writable)" = /dev/zram0 ]"#,
    ),
    (
        "it has no driver for a card that it lacks",
        r#"
        [ ! -e /usr/lib/firmware/amdgpu ]
        modinfo zram
        { modinfo amdgpu 2>&1 || true; } | grep 'Module amdgpu not found'"#,
    ),
    (
        "it has the network's router, name server and time server",
        r#"
        [ "$(ip -4 route show default | cut -d ' ' -f 3 | sort -u)" = 10.77.0.2 ]
        grep -x 'nameserver 10.77.0.3' /run/systemd/resolve/resolv.conf
        timedatectl show-timesync | grep -x LinkNTPServers=10.77.0.4"#,
    ),
    (
        "only a key logs in",
        r#"
        sshd -T | grep -x 'authenticationmethods publickey'
        grep '^root:[*!]' /etc/shadow"#,
    ),
    (
        "its private file is closed, and no user can reach its TPM or its serial numbers",
        r#"
        [ "$(stat -c %a /etc/pool.key)" = 600 ]
        [ "$(stat -c %a /dev/tpmrm0 /sys/firmware/dmi/tables/DMI | xargs)" = '600 400' ]
        udevadm info /sys/class/dmi/id >/run/dmi
        [ "$(grep -c MEMORY_DEVICE /run/dmi)" = 0 ]"#,
    ),
    (
        "it has its files, its secret and a watchdog",
        r#"
        [ "$(cat /etc/issue)" = 'rig1 of pool' ]
        [ "$(stat -c %a /run/rigboot/secrets /run/rigboot/secrets/pool-key | xargs)" = '700 600' ]
        [ "$(cat /sys/class/watchdog/watchdog0/state /proc/sys/kernel/panic | xargs)" = 'active 10' ]"#,
    ),
];

/// This kills the example's worker three times, each time once systemd has started it anew.
const KILL_THE_WORKER: &str = r#"
    worker() { systemctl show --value --property MainPID my-worker; }
    killed=0
    for _ in 1 2 3; do
        until running=$(worker) && [ $running != 0 ] && [ $running != $killed ]; do sleep 0.5; done
        systemctl kill my-worker
        killed=$running
    done
    printf 'a\033[2J'"#;

/// Starts a head with the example's worker, and with variables, files and a secret for `rig1`.
fn start_site_for_rig1() -> Site {
    let mut site = Site::new(Data::new("bios"), RIG1_SETTINGS);
    let data = &site.data;
    data.rigboot(&["plugin", "build", &test_data("everything")]);
    data.rigboot(&["plugin", "build", &project_file("examples/worker").display().to_string()]);
    data.write(
        "config/env/site.env",
        format!("\u{feff}AWKWARD='{AWKWARD}' # quoted\r\nSCOPE=all\r\nPOOL=pool"),
    );
    data.write(
        "config/env/groups/rack.sh",
        "SCOPE=group\nWORKER=\"$POOL/$(hostname)\"\nROWS='a\nb'",
    );
    data.write("config/env/nodes/rig1.env", "SCOPE=node\nPATH=/opt/$POOL/bin:$PATH");
    data.write("config/env/nodes/52-54-00-00-00-09.env", "SCOPE=another node");
    data.write("config/files/groups/rack/etc/issue.j2", "{{ node }} of {{ env.POOL }}");
    data.shell("umask 077; echo private >config/files/groups/rack/etc/pool.key");
    data.write(
        "config/files/all/etc/systemd/system/linked.service",
        "[Service]\nExecStart=sleep 1d",
    );
    data.shell(
        "cd config/files/all/etc/systemd/system; mkdir multi-user.target.wants
        ln -s ../linked.service multi-user.target.wants/",
    );
    site.start_head();
    site.data.set_secret(&["pool-key", "--group", "rack"], "first");
    site
}

fn assert_has_its_variables(site: &Site, guest: &Machine) {
    site.run_in(guest, r#"grep -x "WORKER='pool/rig1'" /etc/environment"#);
    // A unit that waits for the proof has written `/run/work-environment`.
    for listing in ["env -0", "env -i bash --login -c 'env -0'", "cat /run/work-environment"] {
        let variables = output_of(&mut site.ssh(guest, listing)).unwrap();
        for wanted in [
            &format!("AWKWARD={AWKWARD}"),
            "SCOPE=node",
            "WORKER=pool/rig1",
            "ROWS=a\nb",
            "PATH=/opt/pool/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
            "RIGBOOT_GROUP=rack",
        ] {
            assert!(
                variables.split('\0').any(|entry| entry == wanted),
                "{listing}: {wanted:?} in {variables:?}"
            );
        }
    }
}

fn wait_for_rig1_to_log(site: &Site, text: &str) {
    wait_for_text(text, || site.data.rigboot(&["node", "logs", "rig1"]));
}

fn assert_takes_new_settings(site: &Site, guest: &Machine) {
    site.data
        .shell("rm -r config/files; ssh-keygen -qt ed25519 -N '' -f second; cat second.pub >>config/authorized_keys");
    site.data.write("config/env/z.env", "POOL=other");
    site.data.set_secret(&["pool-key", "--node", "rig1"], "the second");
    assert_eq!(site.node(guest.mac)["stale"], "apply");
    site.data.rigboot(&["node", "apply", "--group", "rack", "--restart", "my-worker"]);
    wait_for_rig1_to_log(site, "rig1 works for other, with a key of 10 bytes");
    assert!(site.data.json(&["node", "show", "rig1"])["stale"].is_null());
    site.run_in(guest, "[ ! -L /etc/systemd/system/multi-user.target.wants/linked.service ]; grep Debian /etc/issue; [ $(grep -c ssh- .ssh/authorized_keys) = 2 ]; [ $(grep -c ^POOL= /etc/environment) = 1 ]");
    assert_contains(
        &site.data.refusal(&["node", "apply", "rig1", "--restart", "absent"]),
        "rig1: it has no unit absent",
    );
}

fn assert_a_crash_loop_is_reported(site: &Site, guest: &Machine) {
    let key = site.data.path("key").display().to_string();
    let exec = ["node", "exec", "-i", &key, "--timeout", "300", "--all", "--", KILL_THE_WORKER];
    assert_eq!(site.data.rigboot(&exec), "rig1 (1)\n  a\\u{1b}[2J\n");
    let node = site.wait_for_node(guest, |node| node["state"] == "degraded");
    assert_eq!(node["warnings"], json!(["my-worker.service is crash-looping"]));
}

fn assert_renews_its_lease(site: &Site) {
    let expiry = || {
        let database = rusqlite::Connection::open(site.data.layout().database()).unwrap();
        database.query_one("SELECT expires_s FROM leases", [], |row| row.get::<_, u64>(0)).unwrap()
    };
    let earlier = expiry();
    wait_until("the lease is renewed", || expiry() > earlier);
}

/// The head must be down. A client sends a DISCOVER only once its lease has ended, and by its
/// second one it has done whatever it does to its address.
fn assert_keeps_its_address_past_its_lease(site: &Site) {
    let socket = site.network.inside(|| UdpSocket::bind("0.0.0.0:67")).unwrap().unwrap();
    socket.set_read_timeout(Some(TIMEOUT / 2)).unwrap();
    let mut discovers = 0;
    while discovers < 2 {
        let mut packet = [0; 1500];
        let length = socket.recv(&mut packet).expect("the node has stopped asking for a lease");
        let request = Message::from_bytes(&packet[..length]).unwrap();
        discovers += u32::from(request.opts().msg_type() == Some(MessageType::Discover));
    }
    let ssh_port = site.network.inside(|| TcpStream::connect("10.77.0.5:22")).unwrap();
    ssh_port.expect("the node gave up its address when its lease ended");
}

#[test]
fn a_bios_node_boots_an_overlay_root_and_is_the_same_node_after_an_interrupted_second_boot() {
    let mut site = start_site_for_rig1();
    let spec = MachineSpec { tpm: true, ..MachineSpec::new(1, Boot::Bios) };
    let guest = site.power_on(&spec);
    let node = site.wait_for_stage(&guest, "proved");
    let first_identity = identity(&site, &guest);

    let mut checks = Checks::default();
    checks.run("it passes every stage and its proof", || assert_proved(&node));
    checks.run("it has its name and address, and no GPU", || {
        assert!(first_identity.starts_with("rig1\n"), "{first_identity}");
        assert_eq!(node["address"], "10.77.0.5");
        assert_eq!(node["gpus"], json!([]));
    });
    checks.run("it is bound to its TPM", || assert_eq!(node["identity"], "tpm"));
    for (name, script) in RIG1_SCRIPTS {
        checks.run(name, || site.run_in(&guest, script));
    }
    checks.run("a plugin's files and packages arrive whole", || {
        site.run_in(&guest, &std::fs::read_to_string(test_data("everything/check.sh")).unwrap())
    });
    checks.run("it has an admin's tools", || crate::admin_tools::check(&site, &guest));
    checks.run("it has its variables", || assert_has_its_variables(&site, &guest));
    checks.run("the example's worker runs", || {
        wait_for_rig1_to_log(&site, "rig1 works for pool, with a key of 5 bytes")
    });
    checks
        .run("it takes new settings without a reboot", || assert_takes_new_settings(&site, &guest));
    checks.run("a crash loop is reported", || assert_a_crash_loop_is_reported(&site, &guest));
    checks.run("it renews its lease", || assert_renews_its_lease(&site));

    site.kill_head();
    checks.run("it keeps its address past its lease", || {
        assert_keeps_its_address_past_its_lease(&site)
    });
    site.start_head();
    checks.run("it finds the restarted head, and is not proved again", || {
        let again = site.wait_for_node(&guest, |node| node["online"] == true);
        assert_eq!(again["proofs"], node["proofs"]);
    });

    drop(guest);
    let guest = site.power_on(&spec);
    site.wait_for_console(&guest, "Linux version");
    site.kill_head();
    site.wait_for_console(&guest, "rigboot: waiting for ");
    site.start_head();
    let node = site.wait_for_stage(&guest, "proved");
    checks.run("its second boot outlasts the head's restart", || assert_proved(&node));
    checks.run("it is the same node", || assert_eq!(identity(&site, &guest), first_identity));
    checks.run("its earlier files are gone", || site.run_in(&guest, "[ ! -e /root/numbers ]"));
}

/// Each check has a name, and a script for the guest.
const UEFI_SCRIPTS: [(&str, &str); 6] = [
    ("it is diskless, and writes to zram", DISKLESS_ON_ZRAM),
    (
        "its root is on zram, and the SquashFS is unmounted",
        r#"
        [ "$(findmnt -no SOURCE /)" = /dev/zram0 ]
        loop_devices=$(losetup --all)
        [ -z "$loop_devices" ]"#,
    ),
    (
        "it has booted by UEFI from one of two NICs",
        r#"
        [ -d /sys/firmware/efi ]
        [ "$(hostname)" = rig-525400000002 ]
        [ "$(ip -o link | grep -c link/ether)" = 2 ]"#,
    ),
    (
        "it has the driver, without the parts for other cards",
        r#"
        modprobe amdgpu
        [ -d /sys/module/amdgpu ]
        [ ! -e /usr/lib/firmware/amdgpu/polaris10_smc.bin ]
        dpkg -l firmware-amd-graphics | grep '^ii'
        [ "$(dpkg -l | grep -c libllvm)" = 0 ]"#,
    ),
    (
        "the prover heeds its cgroup's limit",
        "{ systemd-run --scope -p MemoryMax=50M rigboot-pos bench 2>&1 || true; } | grep 'does not fit'",
    ),
    (
        "filling the root ends in ENOSPC, and deleting frees the RAM",
        r#"
        held() { sync; awk '{ print $3 }' /sys/block/zram0/mm_stat; }
        before=$(held)
        head -c 1M /dev/urandom >/run/noise
        while cat /run/noise /run/noise /run/noise /run/noise >>/root/fill 2>/run/error; do :; done
        when_full=$(held)
        rm /root/fill
        grep 'No space left' /run/error
        [ "$when_full" -gt $((before + 100000000)) ]
        [ "$(held)" -lt $((before + 5000000)) ]
        echo recovered >/root/after"#,
    ),
];

fn wait_for_work(site: &Site, guest: &Machine, property: &str) {
    let test = format!("systemctl show miner | grep -qx {property}");
    site.run_in(guest, &format!("timeout 120 sh -c 'until {test}; do sleep 1; done'"));
}

#[test]
fn a_uefi_node_boots_a_zram_root_from_its_second_nic_and_gets_the_driver_for_its_card() {
    let settings = "[proof.space]\nk = 15\nmemory_percent = 2\nanswer_seconds = 30
        [[group]]\nname = 'copied'\nmacs = ['52:54:00:00:00:02']\nroot = 'zram'";
    let mut site = Site::new(Data::new("uefi"), settings);
    site.data.rigboot(&["plugin", "build", "pos-worker"]);
    site.data.rigboot(&["plugin", "build", "slurm"]);
    site.start_head();
    let _slurm = site.start_slurm("slurm.log");
    let unplugged_nic =
        ["-device", "e1000,addr=0x3,romfile=,mac=52:54:00:00:01:02"].map(String::from).into();
    let guest = site.power_on(&MachineSpec {
        amd_display: true,
        memory_mb: 1536,
        extra_qemu_args: unplugged_nic,
        ..MachineSpec::new(2, Boot::UefiPxe)
    });
    let node = site.wait_for_stage(&guest, "proved");

    let mut checks = Checks::default();
    checks.run("it passes every stage and its proof", || {
        assert_proved(&node);
        assert_contains(&node["events"].to_string(), "fetched snponly.efi by TFTP");
    });
    checks.run("it shows its serial number", || assert_eq!(node["identity"], "serials"));
    checks.run("it proves its space", || assert_proved_space(&node));
    checks.run("its card calls for amdgpu, which does not bind to it", || {
        assert_eq!(node["gpus"][0]["id"], "1002:5046");
        assert_eq!(node["gpus"][0]["without_driver"], true);
        assert_contains(&site.data.rigboot(&["node", "list"]), "1 of 1 GPUs without a driver");
        assert_contains(
            &site.data.rigboot(&["node", "show", "rig-525400000002"]),
            "plugin amdgpu: for PCI device 1002:5046",
        );
    });
    for (name, script) in UEFI_SCRIPTS {
        checks.run(name, || site.run_in(&guest, script));
    }
    for verb in ["approve", "apply"] {
        site.data.rigboot(&["node", verb, "rig-525400000002"]);
    }
    site.wait_for_sinfo("rig-525400000002 idle");
    crate::jobs_in_images::check(&mut checks, &site, &guest);
    crate::guest_users::check(&mut checks, &site, &guest, settings);

    site.run_in(&guest, START_WATCHED_WORK);
    let prove = ["node", "prove", "rig-525400000002"];
    checks.run("a proof freezes the work, and thaws it", || {
        assert_contains(&site.data.rigboot(&prove), "plots/s");
        site.run_in(&guest, "[ -e /run/was-frozen ]");
        wait_for_work(&site, &guest, "FreezerState=running");
    });
    checks.run("a failed proof stops the work", || {
        site.configure(&format!("{settings}\ngpus = 1"));
        // A proof may still pass, until the head has read the new setting.
        let failed_proof = || {
            Some(outputs_of(&mut site.data.command(&prove)))
                .filter(|outputs| outputs.code != Some(0))
        };
        assert_contains(&eventually(TIMEOUT, failed_proof).unwrap().both(), "1 of 1 GPUs missing");
        wait_for_work(&site, &guest, "ActiveState=inactive");
    });
}

#[test]
fn the_exported_image_boots_to_a_login_with_no_head_and_opens_a_shell_where_asked() {
    let site = Site::new(Data::empty("headless"), "");
    shared_builds().rigboot(&["image", "build", "--out", &site.data.0.display().to_string()]);
    let kernel = site.data.path("vmlinuz");
    let initramfs = site.data.path("initramfs");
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
