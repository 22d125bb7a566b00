//! Both RAM roots, beside the same system booted from a virtual disk by Debian's own initramfs.

use std::collections::BTreeMap;
use std::process::Command;
use std::time::Duration;

use rigboot_formats::command::output_of;
use rigboot_lab::{Boot, Machine, MachineSpec};
use rigboot_tests::{Data, Site};
use serde_json::Value;

use crate::table::{Table, median};

const ROUNDS: usize = 3;
/// The figure for idle RAM is defined as the one this long after the login prompt.
const IDLE_RAM_DELAY: Duration = Duration::from_secs(5);
const KERNEL_TO_READY: &str = "kernel's start to systemd's ready, s";
const HELD: &str = "RAM held by SquashFS, zram and agent, MB";

const SETTINGS: &str = "
    [[node]]\nmac = '52:54:00:00:00:01'\nroot = 'overlay'
    [[node]]\nmac = '52:54:00:00:00:02'\nroot = 'zram'
    [[node]]\nmac = '52:54:00:00:00:03'\naddress = '10.77.0.3'";

/// The disk gets the image's root as it is, and what stage 2 would add. A copy of that root
/// installs Debian's kernel package, which makes the initramfs with its default settings.
const MAKE_DISK: &str = r#"
    unsquashfs -quiet -no-progress -dest root "$1"
    cp -a root maker
    cp --remove-destination /etc/resolv.conf maker/etc/resolv.conf
    unshare --mount --pid --fork --mount-proc --root=maker env DEBIAN_FRONTEND=noninteractive \
        sh -ec "apt-get update; apt-get install --yes zstd initramfs-tools linux-image-$2"
    mv "maker/boot/initrd.img-$2" initrd
    install -D key.pub root/root/.ssh/authorized_keys
    install -m 600 key root/etc/ssh/ssh_host_ed25519_key
    echo 0123456789abcdef0123456789abcdef >root/etc/machine-id
    mke2fs -q -t ext4 -d root disk 512M
    rm -rf root maker
"#;

/// Prints the microseconds until systemd was ready, and the kilobytes available.
const MEASURE: &str = r#"
    [ "$(systemctl is-system-running --wait)" = running ] &&
    systemctl show --value -p FinishTimestampMonotonic && awk '/MemAvailable/ { print $2 }' /proc/meminfo"#;

/// Prints bytes: in the SquashFS if that is still mounted, in zram, and resident in the agent
/// and the journalctl that it runs.
const MEASURE_HELD: &str = r#"
    sync
    echo $(($(cat /sys/block/loop0/size) * 512))
    awk '{ print $3 }' /sys/block/zram0/mm_stat
    ps -o rss= -C rigboot-agent,journalctl | awk '{ print $1 * 1024 }' "#;

/// Each figure has a name. They are shown in this order.
type Figures = Vec<(String, f64)>;

pub fn run() -> Table {
    let site = Site::start("bench-boot", SETTINGS);
    site.data.rigboot(&["release", "create", "--no-plugins", "--promote"]);
    let image = site.data.manifest("images/default");
    eprintln!("making the disk");
    let mut make_disk = Command::new("sh");
    make_disk
        .current_dir(&site.data.0)
        .args(["-ec", MAKE_DISK, "sh"])
        .arg(site.data.blob_path(&image["root"]));
    output_of(make_disk.arg(image["kernel_release"].as_str().unwrap())).unwrap();

    let mut runs: BTreeMap<&str, Vec<Figures>> = BTreeMap::new();
    for round in 1..=ROUNDS {
        eprintln!("round {round} of {ROUNDS}");
        runs.entry("overlay").or_default().push(from_network(&site, 1));
        runs.entry("disk").or_default().push(from_disk(&site, &image));
        runs.entry("zram").or_default().push(from_network(&site, 2));
    }
    let figure = |system: &str, what: &str| {
        median(
            runs[system].iter().flatten().filter(|(name, _)| name == what).map(|(_, value)| *value),
        )
    };

    let mut table = Table::default();
    let size = ["kernel", "stage1", "root"]
        .iter()
        .map(|part| image[part]["size"].as_f64().unwrap())
        .sum::<f64>();
    table.at_most("kernel, stage 1 and root, MB", size / 1e6, 85.0);
    for system in ["overlay", "zram", "disk"] {
        for (what, _) in &runs[system][0] {
            match (system, what.as_str()) {
                ("overlay", HELD) => {
                    table.at_most(format!("{system}: {what}"), figure(system, what), 90.0)
                }
                _ => table.add(format!("{system}: {what}"), figure(system, what)),
            }
        }
    }
    let ratio = figure("overlay", KERNEL_TO_READY) / figure("disk", KERNEL_TO_READY);
    table.at_most("overlay over disk, kernel's start to systemd's ready", ratio, 1.0);
    table
}

fn numbers(text: &str) -> Vec<f64> {
    text.split_whitespace().map(|word| word.parse().unwrap()).collect()
}

fn common_figures(measured: &str) -> Figures {
    let values = numbers(measured);
    vec![
        (KERNEL_TO_READY.into(), values[0] / 1e6),
        ("memory available when idle, MB".into(), values[1] * 1024.0 / 1e6),
    ]
}

/// A login during the boot would slow it, so the console says when to ask.
fn let_settle(site: &Site, guest: &Machine) {
    site.wait_for_console(guest, " login: ");
    std::thread::sleep(IDLE_RAM_DELAY);
}

pub fn bytes_sent_to(site: &Site, guest: &Machine) -> f64 {
    site.network.traffic(&guest.port).unwrap().1 as f64
}

fn from_network(site: &Site, number: u8) -> Figures {
    let guest = site.power_on(&MachineSpec::new(number, Boot::Bios));
    let_settle(site, &guest);
    let node = site.wait_for_stage(&guest, "ready");
    let fetched = bytes_sent_to(site, &guest);
    let reached = |stage: &str, clock: &str| {
        let mut events = node["events"].as_array().unwrap().iter();
        events.find(|event| event["stage"] == stage && event["outcome"] == "reached").unwrap()
            [clock]
            .as_f64()
            .unwrap()
            / 1000.0
    };
    let uptime = |stage| reached(stage, "uptime_ms");
    let common = common_figures(&site.run_in(&guest, MEASURE));
    let figures = [
        ("bytes fetched, with packet headers, MB", fetched / 1e6),
        (
            "first lease to the loader's script, s",
            reached("loader", "at_ms") - reached("dhcp", "at_ms"),
        ),
        (
            "script to kernel's start, s",
            reached("kernel", "at_ms") - uptime("kernel") - reached("loader", "at_ms"),
        ),
        ("kernel and network, s", uptime("kernel")),
        ("root fetched and built, s", uptime("root") - uptime("kernel")),
        ("stage 2, s", uptime("plugins") - uptime("root")),
        ("systemd, s", common[0].1 - uptime("plugins")),
    ];
    let held = numbers(&site.run_in(&guest, MEASURE_HELD)).iter().sum::<f64>() / 1e6;
    figures
        .into_iter()
        .map(|(what, value)| (what.into(), value))
        .chain(common)
        .chain([(HELD.into(), held)])
        .collect()
}

fn from_disk(site: &Site, image: &Value) -> Figures {
    let Site { data, network, .. } = site;
    let guest = site.power_on(&disk_machine(data, image));
    let_settle(site, &guest);
    let mut ssh = network.command("ssh");
    ssh.args(["-o", "StrictHostKeyChecking=no", "-o", "UserKnownHostsFile=/dev/null", "-i"])
        .arg(data.path("key"));
    common_figures(&output_of(ssh.args(["root@10.77.0.3", MEASURE])).unwrap())
}

fn disk_machine(data: &Data, image: &Value) -> MachineSpec {
    let arguments = "root=/dev/vda rw console=tty0 loglevel=6 console=ttyS0".into();
    let boot = Boot::Kernel {
        kernel: data.blob_path(&image["kernel"]),
        initramfs: data.path("initrd"),
        arguments,
    };
    let extra_qemu_args =
        ["-drive", "file=disk,format=raw,if=virtio,snapshot=on"].map(String::from).into();
    MachineSpec { extra_qemu_args, ..MachineSpec::new(3, boot) }
}
