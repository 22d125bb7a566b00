//! Homes, shares, a scratch disk and the bounds on the root, in a guest.

use std::fs::File;

use rigboot_formats::Hash;
use rigboot_lab::{Boot, Machine, MachineSpec, Process};
use rigboot_tests::{
    Checks, Data, HEAD_ADDRESS, Site, TIMEOUT, assert_contains, eventually_slowly, wait_until,
};

use crate::homes::start_nfs;

const USERS: &str = "[[user]]\nname = 'ml1'\n[[user]]\nname = 'ml2'\n";
const AS_USER: &str = r#"as() { setpriv --reuid="$1" --regid="$1" --init-groups sh -ec "$2"; }"#;

/// Returns the entries that put guest 1 into a group, each with these further keys.
pub fn group_and_node(group_keys: &str, node_keys: &str) -> String {
    format!(
        "[[group]]\nname = 'row'\n{group_keys}
        [[node]]\nmac = '52:54:00:00:00:01'\ngroup = 'row'\n{node_keys}\n"
    )
}

fn settings(group_keys: &str, rest: &str) -> String {
    format!("{}{USERS}{rest}", group_and_node(group_keys, ""))
}

/// Gives a guest a blank disk, and one with someone's file system.
pub fn add_disks(site: &Site, spec: &mut MachineSpec) {
    for (name, device) in [("blank", "nvme"), ("taken", "virtio-blk-pci")] {
        File::create(site.data.path(name)).unwrap().set_len(64 << 20).unwrap();
        let words = format!(
            "-drive if=none,id={name},format=raw,file={name} -device {device},drive={name},serial={name}"
        );
        spec.extra_qemu_args.extend(words.split(' ').map(String::from));
    }
    site.data.shell("mke2fs -q -t ext4 -L photos taken");
}

fn run_in(site: &Site, guest: &Machine, script: &str) -> String {
    site.run_in(guest, &format!("{AS_USER}\n{script}"))
}

/// Runs `script` when `condition` holds in the guest.
#[track_caller]
pub fn once(site: &Site, guest: &Machine, condition: &str, script: &str) -> String {
    let seconds = TIMEOUT.as_secs() / 2;
    let wait = format!("until {condition}; do [ $SECONDS -lt {seconds} ]; sleep 1; done");
    run_in(site, guest, &format!("{wait}\n{script}"))
}

/// Waits until the head shows this problem, or no longer does.
#[track_caller]
fn wait_for_problem(site: &Site, guest: &Machine, text: &str, is_shown: bool) {
    let warnings = || site.node(guest.mac)["warnings"].to_string();
    let found =
        eventually_slowly(TIMEOUT / 2, || (warnings().contains(text) == is_shown).then_some(()));
    assert!(found.is_some(), "{text:?} is not {is_shown} of {}", warnings());
}

/// The guest must have booted with [`group_and_node`] and [`add_disks`]. This replaces the site's
/// settings.
pub fn check(site: &mut Site, guest: &Machine, checks: &mut Checks) {
    site.kill_head();
    site.configure(&settings("", ""));
    site.start_head();
    site.wait_for_node(guest, |node| node["online"] == true);
    let _nfs = start_nfs(site, "nfs.log");
    checks.run("a home is its owner's alone", || homes_are_private(site, guest));
    checks.run("no user can fill the root", || the_root_is_bounded(site, guest));
    checks.run("only a named blank disk is written", || only_a_blank_disk_is_used(site, guest));
    checks.run("shares come and go", || shares_follow_the_settings(site, guest));
}

fn homes_are_private(site: &Site, guest: &Machine) {
    let script = "as ml1 'echo saved >/home/ml1/checkpoint'
        as ml2 'cat /home/ml1/checkpoint' 2>&1 || cat /home/ml1/checkpoint 2>&1 || true";
    let said = once(site, guest, "[ -d /home/ml1 -a -d /home/ml2 ] && id ml2", script);
    assert_eq!(said.matches("Permission denied").count(), 2, "{said}");
    assert_eq!(site.data.shell("cat homes/ml1/checkpoint"), "saved\n");

    site.data.shell("echo edited on the head >homes/ml1/checkpoint");
    let said = run_in(site, guest, "as ml1 'cat /home/ml1/checkpoint; ls -a /home/ml1'");
    assert!(said.starts_with("edited on the head\n") && said.contains(".profile"), "{said}");
}

fn the_root_is_bounded(site: &Site, guest: &Machine) {
    let writable =
        "as ml1 'find / /run -xdev ( -type d -o -type f ) -writable -print0 2>/dev/null || true'";
    let writable = writable.replace('(', "\\(").replace(')', "\\)");
    let mounts = run_in(site, guest, &format!("{writable} | xargs -0 stat -c %m | sort -u"));
    assert_contains(&mounts, "/var/tmp\n");
    assert!(mounts.lines().all(|mount| mount != "/" && mount != "/run"), "{mounts}");
    let said =
        run_in(site, guest, "as ml1 'fallocate -l 400M /var/tmp/big' 2>&1 || rm /var/tmp/big");
    assert_contains(&said, "No space left");

    run_in(site, guest, "fallocate -l $(($(df -B1 --output=avail / | tail -n 1) - 9000000)) /big");
    wait_for_problem(site, guest, "its root is nearly full", true);
    run_in(site, guest, "rm /big");
    wait_for_problem(site, guest, "its root is nearly full", false);
}

fn only_a_blank_disk_is_used(site: &Site, guest: &Machine) {
    let hash_of = |disk| Hash::of(&std::fs::read(site.data.path(disk)).unwrap());
    let before = ["blank", "taken"].map(hash_of);
    let name =
        |link| site.configure(&settings(&format!("scratch_disk = '/dev/disk/by-id/{link}'"), ""));
    name("*");
    wait_for_problem(site, guest, "several disks have that name", true);
    name("virtio-taken");
    wait_for_problem(site, guest, "/dev/vda holds ext4, and is left alone", true);
    wait_for_problem(site, guest, "wipefs --all /dev/disk/by-id/virtio-taken &&", true);
    assert_eq!(["blank", "taken"].map(hash_of), before);

    name("nvme-*");
    site.data.publish_model("tiny", "cached");
    let script =
        "echo kept >/scratch/users/file; mkdir /scratch/jobs/7; sleep 2; cat /volumes/tiny/weights";
    assert_eq!(once(site, guest, "[ -d /scratch/.volumes ]", script), "cached\n");
    once(site, guest, "ls /scratch/.volumes/*", "");
    site.configure(&settings("", ""));
    once(site, guest, "! mountpoint /scratch", "");
    name("nvme-*");
    once(site, guest, "grep kept /scratch/users/file", "");
    wait_for_problem(site, guest, "scratch disk", false);
    assert_eq!(hash_of("taken"), before[1]);
}

/// The guest must have a scratch disk, and `ml1` and `ml2` must be able to run jobs on it.
pub fn check_scratch_of_a_job(site: &Site, guest: &Machine) {
    let job = "cd /scratch/jobs/$SLURM_JOB_ID; echo kept | tee file >/scratch/users/$USER/note
        stat -c \"%U %a %m\" . /scratch/users/$USER";
    let said = site.logged_in("ml1", &format!("srun sh -ec '{job}'"));
    assert_eq!(said, "ml1 700 /scratch\n".repeat(2));
    once(site, guest, "! ls /scratch/jobs/*/file", "");
    assert_eq!(site.logged_in("ml1", "srun cat /scratch/users/ml1/note"), "kept\n");
    let refusal = site.failure_logged_in("ml2", "srun cat /scratch/users/ml1/note");
    assert_contains(&refusal, "Permission denied");
}

fn shares_follow_the_settings(site: &Site, guest: &Machine) {
    let mounts = format!(
        "[[mount]]\nshare = '10.77.200.1:/away'\npath = '/away'
        [[mount]]\nshare = '{HEAD_ADDRESS}:/home/ml2'\npath = '/srv/data'\nread_only = true"
    );
    site.configure(&settings("", &mounts));
    let script =
        "findmnt -no OPTIONS /srv/data; as ml2 'ls -a /srv/data; ! touch /srv/data/x 2>&1'";
    let said = once(site, guest, "grep /srv/data /proc/mounts", script);
    for wanted in ["ro,nosuid,nodev", ".profile", "Read-only file system"] {
        assert_contains(&said, wanted);
    }
    wait_for_problem(site, guest, "it lacks /away from 10.77.200.1:/away", true);
    let wait = "timeout 3 /usr/lib/rigboot/rigboot-agent wait-for-storage";
    assert_eq!(run_in(site, guest, &format!("{wait} || echo $?")), "124\n");
    site.configure(&settings("", ""));
    once(site, guest, &format!("{wait} && ! grep /srv/data /proc/mounts"), "");
    wait_for_problem(site, guest, "/away", false);
}

fn writers_wait(site: &Site, guest: &Machine, nfs: &mut Option<Process>) {
    let writer = "exec 3>/home/ml1/log; flock 3; echo before >&3; sync /home/ml1/log
        until [ -e /tmp/go ]; do sleep 1; done; echo after >&3; sync /home/ml1/log; echo end >&3";
    run_in(site, guest, &format!("as ml1 '{writer}' </dev/null >/dev/null 2>&1 &"));
    let log = || std::fs::read_to_string(site.data.path("homes/ml1/log")).unwrap_or_default();
    wait_until("the writer has begun", || log() == "before\n");
    *nfs = None;
    run_in(site, guest, "touch /tmp/go; systemctl restart rigboot-storage");
    wait_for_problem(site, guest, "it has lost /home", true);
    *nfs = Some(start_nfs(site, "nfs-2.log"));
    wait_until("the writer has ended", || log() == "before\nafter\nend\n");
    wait_for_problem(site, guest, "/home", false);
}

/// This does to the running guest what a plugin with a home would do at its boot.
fn local_homes_stay(site: &Site, guest: &Machine) {
    site.configure(&settings("", "").replace(USERS, ""));
    let script = "useradd --create-home miner; systemctl restart rigboot-local-homes";
    once(site, guest, "! grep ' /home' /proc/mounts", script);
    site.configure(&settings("", ""));
    let script = "as ml1 'cat /home/ml1/log'; as miner 'cd /home/miner; cat .profile >copy; stat -c %m copy'";
    let said = once(site, guest, "grep ' /home/ml1 ' /proc/mounts && id ml1", script);
    assert!(said.ends_with("end\n/home/miner\n"), "{said}");

    // A new user's home shows that the service has gone through the homes again.
    run_in(site, guest, "mkdir /home/shared; mount --bind /home/ml2 /home/shared");
    site.configure(&settings("", "[[user]]\nname = 'ml3'"));
    once(site, guest, "grep ' /home/ml3 ' /proc/mounts", "sleep 6; umount /home/shared");
}

#[test]
#[ignore = "slow; make test-full runs it"]
fn no_file_server_holds_up_a_boot_or_a_shutdown_and_running_work_waits_for_it() {
    let mut site = Site::new(Data::new("guest-storage-outages"), &settings("", ""));
    site.data.rigboot(&["plugin", "remove", "pog-miner"]);
    site.start_head();
    let mut guest = site.power_on(&MachineSpec::new(1, Boot::Bios));
    site.wait_for_stage(&guest, "ready");
    wait_for_problem(&site, &guest, "it lacks /home", true);
    let mut nfs = Some(start_nfs(&site, "nfs-1.log"));
    homes_are_private(&site, &guest);
    let mut checks = Checks::default();
    checks.run("an open file outlasts an outage", || writers_wait(&site, &guest, &mut nfs));
    checks.run("local homes stay beside the shared ones", || local_homes_stay(&site, &guest));

    // A program waits for the server with data that is not written yet.
    let writer = "exec 3>/home/ml1/late; echo unsent >&3; touch /tmp/open; exec sleep 999";
    run_in(&site, &guest, &format!("as ml1 '{writer}' </dev/null >/dev/null 2>&1 &"));
    once(&site, &guest, "[ -e /tmp/open ]", "");
    drop(nfs);
    site.data.rigboot(&["node", "poweroff", "--yes", &guest.mac.to_string()]);
    wait_until("the guest is off", || guest.console.require_running().is_err());
    let console = guest.console.log();
    assert!(
        console.contains("Power down") && !console.contains("Forcibly"),
        "{}",
        guest.console.tail()
    );
}
