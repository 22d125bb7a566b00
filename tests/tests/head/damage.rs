//! A head that has lost a part of its state, and commands that are killed halfway.

use std::io::Write;
use std::process::Stdio;

use rigboot_formats::release::SignedRelease;
use rigboot_formats::wire::{self, FromAgent, Reading};
use rigboot_tests::agent::{QUICK_PROOFS, Rig, with_cards};
use rigboot_tests::filler::{Filler, plugin_named};
use rigboot_tests::node::SimulatedNode;
use rigboot_tests::{Data, Site, assert_contains, outputs_of, wait_for_text, wait_until};
use serde_json::json;

/// Returns a head that has release 1, and the path of its backup.
fn backed_up_site(name: &str) -> (Site, String) {
    let site = Site::start_with_filler(name, "allow_other_dhcp = true");
    site.data.set_secret(&["early", "--all"], "kept");
    let backup = site.data.path("head.tar.zst").display().to_string();
    site.data.rigboot(&["backup", &backup]);
    (site, backup)
}

fn stop(site: &mut Site) {
    assert!(site.head.take().unwrap().stop().unwrap().success());
}

/// Checks that `serve`, `doctor` and `backup` all fail, and give this cause.
#[track_caller]
fn assert_all_refuse(site: &Site, cause: &str) {
    let refused = site.data.path("refused.tar.zst");
    for command in [&["serve"][..], &["doctor"], &["backup", refused.to_str().unwrap()]] {
        let outputs = outputs_of(&mut site.command(command));
        assert_eq!(outputs.code, Some(1), "{command:?}");
        assert_contains(&outputs.both(), cause);
    }
    assert!(!refused.exists());
}

fn secrets(site: &Site) -> Vec<String> {
    let all = site.data.json(&["secret", "list"]);
    all.as_array().unwrap().iter().map(|own| own["name"].as_str().unwrap().into()).collect()
}

/// Checks the release that a node would boot, as the node does.
fn assert_release_verifies(site: &Site) {
    let node = SimulatedNode::join(site, 1, &[]);
    let boot = node.begin_boot();
    let signed = node.curl(&[], &wire::release_path(boot.release));
    let signed: SignedRelease = serde_json::from_str(&signed).unwrap();
    signed.verify(&boot.signing_key, boot.release).unwrap();
}

#[test]
fn lost_keys_stop_the_head_and_come_back_from_a_backup_beside_the_newer_database() {
    let (mut site, backup) = backed_up_site("lost-keys");
    let (_other, foreign_backup) = backed_up_site("lost-keys-other");
    site.data.set_secret(&["late", "--all"], "kept");
    stop(&mut site);
    site.data.shell("mv state/keys keys-before");
    assert_all_refuse(&site, "state/keys/signing.key is missing");
    assert_contains(&site.data.refusal(&["restore", &backup]), "rigboot repair --from");
    let refusal = site.data.refusal(&["repair", "--from", &foreign_backup]);
    assert_contains(&refusal, "another signing key");
    assert!(!site.data.layout().keys().exists());

    site.data.shell("cp -r ../lost-keys-other/state/keys state/");
    assert_all_refuse(&site, "is not the key that signed the releases");
    site.data.rigboot(&["repair", "--from", &backup]);
    site.data.shell("diff -r keys-before state/keys");
    site.start_head();
    assert_eq!(secrets(&site), ["early", "late"]);
}

#[test]
fn whole_folders_that_are_lost_are_noticed_and_come_back_from_a_backup() {
    let (mut site, backup) = backed_up_site("lost-folders");
    let (_other, foreign_backup) = backed_up_site("lost-folders-other");
    let refusal = site.data.refusal(&["repair", "--from", &foreign_backup]);
    assert_contains(&refusal, "another signing key");
    site.data.shell("mv config config-before");
    assert_contains(&site.data.refusal(&["backup", &backup]), "rigboot.toml is missing or empty");
    stop(&mut site);

    site.data.shell("mv artifacts artifacts-before; rm -r state; cp -r config-before config");
    assert_all_refuse(&site, "state/rigboot.db is missing");
    site.data.shell("rm -r config");
    site.data.rigboot(&["repair", "--from", &backup]);
    site.data.shell("echo { >artifacts/plugins/pog-miner.json");
    site.data.rigboot(&["repair", "--from", &backup]);
    site.data.shell(
        "diff -r config-before config; diff -r -x .lock -x blobs artifacts-before artifacts",
    );
    site.start_head();
    assert_eq!(secrets(&site), ["early"]);
}

#[test]
fn without_a_backup_new_keys_sign_the_same_releases_again() {
    let (mut site, _) = backed_up_site("new-keys");
    let releases = site.data.json(&["release", "list"]);
    site.data.shell("rm -r state/keys");
    wait_for_text("could not start again", || site.data.messages(&["node", "list"]));
    assert_contains(&site.data.refusal(&["repair", "--new-keys"]), "stop it first");
    site.kill_head();
    assert_contains(&site.data.refusal(&["repair", "--new-database"]), "repair --new-keys`");
    site.data.rigboot(&["repair", "--new-keys"]);
    site.start_head();
    assert_eq!(site.data.json(&["release", "list"]), releases);
    assert_eq!(secrets(&site), ["early"]);
    assert_release_verifies(&site);
}

#[test]
fn a_lost_database_stops_the_head_which_then_releases_nothing_by_itself() {
    let (mut site, backup) = backed_up_site("lost-database");
    let releases = site.data.json(&["release", "list"]);
    Filler::new(&site.data).add_plugin(plugin_named("never-released"), 1);
    site.kill_head();
    site.data.shell(": >state/rigboot.db; cp state/rigboot.db-wal log-before");
    assert_all_refuse(&site, "state/rigboot.db is empty");
    site.data.rigboot(&["repair", "--from", &backup]);
    site.data.shell("cmp log-before state/replaced-*/rigboot.db-wal");
    site.start_head();
    assert_eq!(site.data.json(&["release", "list"]), releases);
    assert_eq!(secrets(&site), ["early"]);

    stop(&mut site);
    site.data.shell("rm state/rigboot.db");
    assert_all_refuse(&site, "state/rigboot.db is missing");
    site.data.rigboot(&["repair", "--new-database"]);
    site.start_head();
    assert_eq!(site.data.json(&["release", "list"]), json!([]));
    site.data.rigboot(&["release", "create", "--no-plugins", "--promote"]);
    assert_release_verifies(&site);
}

#[test]
fn the_database_needs_its_log_after_a_crash_and_not_after_a_clean_stop() {
    let (mut site, _) = backed_up_site("clean-stop");
    stop(&mut site);
    site.data.shell("test ! -s state/rigboot.db-wal; rm state/rigboot.db-wal");
    site.start_head();
    assert_eq!(secrets(&site), ["early"]);

    site.data.set_secret(&["late", "--all"], "kept");
    site.kill_head();
    site.data.shell("rm state/rigboot.db-wal");
    assert_all_refuse(&site, "its -wal file, which is missing");
    site.data.shell("rm state/rigboot.db-shm");
    site.start_head();
}

#[test]
fn a_damaged_kernel_is_noticed_everywhere_and_mended_while_the_head_serves() {
    let (site, backup) = backed_up_site("damaged-kernel");
    let kernel = site.data.manifest("images/default")["kernel"].take();
    let path = site.data.blob_path(&kernel);
    let node = SimulatedNode::join(&site, 1, &[]);
    let url = wire::blob_path(kernel["hash"].as_str().unwrap());
    let status = || node.curl(&["--output", "/dev/null", "--write-out", "%{http_code}"], &url);
    assert_eq!(status(), "200");
    site.data.shell(&format!("cp head.tar.zst good; printf rot | dd of={path:?} conv=notrunc"));
    assert_eq!(status(), "500");

    let cause = format!("release 1 cannot boot: in image default, {} is damaged", path.display());
    wait_for_text(&cause, || site.data.messages(&["node", "list"]));
    let doctor = outputs_of(&mut site.command(&["doctor"]));
    assert_eq!(doctor.code, Some(1));
    assert_contains(&doctor.stdout, &cause);
    assert_contains(&site.data.refusal(&["backup", &backup]), &cause);
    site.data.shell("cmp good head.tar.zst");
    let damaged = site.data.path("damaged.tar.zst").display().to_string();
    assert_contains(&site.data.messages(&["backup", "--allow-damaged", &damaged]), &cause);
    assert_contains(&site.data.refusal(&["repair", "--from", &damaged]), &cause);

    site.data.rigboot(&["repair", "--from", &backup]);
    assert_eq!(status(), "200");
    assert_contains(&outputs_of(&mut site.command(&["doctor"])).stdout, "the artifacts are whole");
}

const HIDDEN: &str = "find . -name '.?*' ! -name .lock -prune -print";

#[test]
fn a_killed_backup_leaves_nothing_and_what_older_commands_left_is_removed() {
    let (mut site, _) = backed_up_site("killed-backup");
    // The kernel kills the command once its file has this many kilobytes.
    let rigboot = rigboot_tests::program("rigboot");
    let script = format!("ulimit -c 0 -f 100; {rigboot:?} --data . backup out/new || echo $?");
    assert_eq!(site.data.shell(&script), "153\n");
    assert_eq!(site.data.shell("ls -A out"), "");

    site.kill_head();
    site.data.write("state/.tmpa1B2c3/snapshot.db", "secrets");
    site.data.write("artifacts/blobs/.tmpd4E5f6", "half");
    site.data.write("out/.rigboot-draft-a1B2c3", "half");
    site.start_head();
    site.data.rigboot(&["release", "gc"]);
    site.data.rigboot(&["backup", site.data.path("out/new").to_str().unwrap()]);
    assert_eq!(site.data.shell(HIDDEN), "");
}

#[test]
fn no_head_starts_on_a_restore_that_was_cut_off_and_another_restore_finishes_it() {
    let (mut site, backup) = backed_up_site("cut-restore");
    let (_other, other_backup) = backed_up_site("cut-restore-other");
    site.kill_head();
    site.data = Data::empty("cut-restore-new");
    let assert_head_refuses = |site: &Site| {
        assert_contains(&outputs_of(&mut site.command(&["serve"])).stderr, "has not finished");
    };
    let mut restore = site.data.command(&["restore", "-"]).stdin(Stdio::piped()).spawn().unwrap();
    let bytes = std::fs::read(&backup).unwrap();
    restore.stdin.as_mut().unwrap().write_all(&bytes[..bytes.len() - 100]).unwrap();
    wait_until("it has unpacked the keys", || {
        site.data.path("state/.restoring/state/keys").exists()
    });
    restore.kill().unwrap();
    restore.wait().unwrap();
    assert_head_refuses(&site);
    site.data.rigboot(&["restore", &backup]);
    assert_eq!(site.data.shell(HIDDEN), "");

    // This is how a restore leaves things if it dies between two moves.
    site.data.shell(&format!(
        "mkdir -p state/.restoring/state; mv state/rigboot.db state/.restoring/state/
        tar -xOf {backup:?} backup.json >state/.restoring/checked"
    ));
    assert_head_refuses(&site);
    assert_contains(&site.data.refusal(&["restore", &other_backup]), "another backup");
    site.data.rigboot(&["restore", &backup]);
    assert_eq!(site.data.shell(HIDDEN), "");
    site.start_head();
    assert_eq!(secrets(&site), ["early"]);
}

#[test]
fn a_device_that_a_node_reports_twice_counts_once() {
    let site = Site::start_with_filler("device-twice", QUICK_PROOFS);
    let mut inventory = with_cards(&[0xfff1]);
    inventory.pci.extend(inventory.pci.clone());
    let rig = Rig::switch_on(&site, 1, inventory);
    assert_eq!(rig.wait_for_state(&site, "up")["gpus"].as_array().unwrap().len(), 1);
    let reading = |celsius| Reading { device: "cpu".into(), celsius: Some(celsius), watts: None };
    rig.to_head.send(FromAgent::Readings { readings: vec![reading(41.0), reading(42.0)] }).unwrap();
    let scrape =
        "cd state; curl -sSf --noproxy '*' --unix-socket api.sock http://head/api/v1/metrics";
    wait_for_text("device=\"cpu\"} 41", || site.data.shell(scrape));
    let metrics = site.data.shell(scrape);
    for series in ["\nrigboot_device_temperature_celsius{", "\nrigboot_gpu_passed{"] {
        assert_eq!(metrics.matches(series).count(), 1, "{metrics}");
    }
}
