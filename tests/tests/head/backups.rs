//! Backups of a running head, and what `restore` accepts.

use rigboot_formats::wire::Inventory;
use rigboot_tests::agent::{QUICK_PROOFS, Rig};
use rigboot_tests::node::SimulatedNode;
use rigboot_tests::{Checks, Data, Site, assert_contains, program, project_file};

/// Returns the path of a new backup, `head.tar.zst`.
fn back_up(data: &Data) -> String {
    let backup = data.path("head.tar.zst").display().to_string();
    data.rigboot(&["backup", &backup]);
    backup
}

#[test]
fn a_restored_head_is_the_same_head_and_takes_its_running_nodes_back() {
    let mut site =
        Site::start_with_filler("backup", &format!("allow_other_dhcp = true\n{QUICK_PROOFS}"));
    let rig = Rig::switch_on(&site, 1, Inventory::default());
    let other = SimulatedNode::join(&site, 2, &[]);
    site.data.set_secret(&["key", "--all"], "kept");
    site.data.rigboot(&["node", "approve", &other.mac.to_string()]);
    site.data.rigboot(&["release", "create", "--no-plugins"]);
    site.data.new_token(&["reader"]);
    let node = rig.wait_for(&site, |node| node["state"] == "up" && node["workers"][0].is_object());
    let records = |site: &Site| {
        let commands: [&[&str]; 4] =
            [&["release", "list"], &["token", "list"], &["secret", "list"], &["audit"]];
        (
            commands.map(|command| site.data.json(command)),
            site.data.rigboot(&["node", "logs", "rig-020000000001"]),
            site.data.shell("cat state/keys/* config/rigboot.toml | cksum"),
        )
    };
    let before = records(&site);
    let restored = Data::empty("backup-restored");
    restored.rigboot(&["restore", &back_up(&site.data)]);

    site.kill_head();
    site.data = restored;
    site.start_head();
    assert_eq!(rig.wait_for_state(&site, "up"), node);
    assert_eq!(records(&site), before);
    // Only the holder of a lease gets a script, so this shows that the lease was restored.
    assert_eq!(other.identity(Inventory::default()), "rig-020000000002 default key=kept");
    assert_eq!(
        site.data.json(&["release", "create"])["number"],
        1,
        "every artifact is there, and the key signs as before"
    );
}

#[test]
fn a_backup_is_private_and_is_not_restored_over_a_site() {
    let site = Site::start_with_filler("backup-private", "allow_other_dhcp = true");
    let backup = back_up(&site.data);
    assert_eq!(site.data.shell("stat -c %a head.tar.zst"), "600\n");
    assert_contains(&site.data.refusal(&["restore", &backup]), "is not empty");
}

/// This stands in for `docker compose run`. Like a container, the program gets only a pipe.
const DOCKER: &str = r#"#!/bin/bash
set -euo pipefail
[ "$2" != version ] || exit 0
until [ "$1" = --workdir ]; do shift; done
cd "${2#/host}"
shift 3
"$REAL_RIGBOOT" "${@/#\/host/}" | cat
"#;

#[test]
fn a_backup_is_private_through_a_redirection_and_can_be_encrypted_with_age() {
    let site = Site::start_with_filler("backup-age", "allow_other_dhcp = true");
    site.data.write("bin/docker", DOCKER);
    site.data
        .shell("chmod +x bin/docker; for key in one two other; do age-keygen -o $key.key; done");
    let mut checks = Checks::default();
    for (way, command) in [("direct", program("rigboot")), ("wrapped", project_file("rigboot"))] {
        let run = |script: &str| {
            site.data.shell(&format!(
                "umask 022; export RIGBOOT_DATA=$PWD PATH=$PWD/bin:$PATH REAL_RIGBOOT={:?}
                rigboot={command:?} way={way}\n{script}",
                program("rigboot")
            ))
        };
        checks.run(&format!("{way}: the shell's file is closed to others"), || {
            let script = "$rigboot backup - >$way; stat -c %a $way; tar -tf $way backup.json";
            assert_eq!(run(script), "600\nbackup.json\n");
        });
        checks.run(&format!("{way}: age opens it for each recipient"), || {
            let script = "age-keygen -y two.key >recipients
                $rigboot backup -r $(age-keygen -y one.key) $way.age --recipients-file recipients
                for key in one two; do age -d -i $key.key $way.age | tar --zstd -t backup.json; done";
            assert_eq!(run(script), "backup.json\nbackup.json\n");
        });
        checks.run(
            &format!("{way}: what cannot be decrypted is refused, and leaves nothing"),
            || {
                for (arguments, cause) in [
                    ("$way.age", "name its secret key with --identity"),
                    ("$way.age -i other.key", "no key in other.key is one of"),
                    ("cut.age -i one.key", "cut short"),
                    ("$way -i one.key", "is not encrypted"),
                ] {
                    let script = format!(
                        "head -c -20 $way.age >cut.age; export RIGBOOT_DATA=$PWD/$way-restored
                    if $rigboot restore {arguments} 2>&1; then exit 1; fi"
                    );
                    assert_contains(&run(&script), cause);
                }
                assert_eq!(run("find $way-restored -type f"), "");
            },
        );
        checks.run(&format!("{way}: it restores its own encryption and that of age"), || {
            run("age -R recipients -o by-age $way
                for file in $way.age by-age; do
                    RIGBOOT_DATA=$PWD/$way-from-$file $rigboot restore --identity $PWD/two.key $file
                    diff -r state/keys $way-from-$file/state/keys
                done");
        });
    }
}

/// The mode of a folder decides whether a closed file in it is a secret.
#[test]
fn a_restore_keeps_the_modes_of_the_configurations_folders() {
    let site = Site::start_with_filler("backup-modes", "allow_other_dhcp = true");
    let modes_after_restore = |name: &str, backup: &str| {
        let restored = Data::empty(name);
        restored.rigboot(&["restore", backup]);
        restored.shell("cd config; stat -c %a files files/all files/all/key")
    };
    site.data.shell(
        "mkdir -m 755 config/files; (umask 077; mkdir config/files/all; : >config/files/all/key)",
    );
    assert_eq!(modes_after_restore("backup-modes-new", &back_up(&site.data)), "755\n700\n600\n");

    // The first release's backups hold only files.
    site.data.shell(
        "mkdir old; tar -C old -xf head.tar.zst; cd old; chmod -R go= config
        tar --zstd -cf ../old.tar.zst backup.json $(find config artifacts state -type f)",
    );
    let old = site.data.path("old.tar.zst").display().to_string();
    assert_eq!(modes_after_restore("backup-modes-old", &old), "700\n700\n600\n");
}

#[test]
fn a_refused_restore_leaves_nothing_behind() {
    let site = Site::start_with_filler("backup-faulty", "allow_other_dhcp = true");
    let backup = back_up(&site.data);
    site.data.shell("head -c -2 head.tar.zst >cut.tar.zst; mkdir newer; tar -C newer -xf head.tar.zst backup.json state");
    rusqlite::Connection::open(site.data.path("newer/state/rigboot.db"))
        .unwrap()
        .pragma_update(None, "user_version", 99)
        .unwrap();
    site.data.shell("tar -C newer --zstd -cf newer.tar.zst backup.json state/rigboot.db state/keys/{signing,tls}.key");
    let restored = Data::empty("backup-faulty-restored");
    let mut checks = Checks::default();
    for (file, cause) in [
        ("cut.tar.zst", "cut short"),
        ("newer.tar.zst", "a newer Rigboot wrote it"),
        ("key.pub", "no backup"),
    ] {
        checks.run(&format!("{file} is refused"), || {
            let path = site.data.path(file).display().to_string();
            assert_contains(&restored.refusal(&["restore", &path]), cause);
            assert_eq!(restored.shell("find . -type f"), "");
        });
    }
    restored.rigboot(&["restore", &backup]);
}
