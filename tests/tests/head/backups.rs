//! Backups of a running head, and what `restore` accepts.

use std::io::Read;
use std::process::Stdio;

use rigboot_formats::volume::{Description, Version};
use rigboot_formats::wire::Inventory;
use rigboot_tests::agent::{QUICK_PROOFS, Rig};
use rigboot_tests::node::SimulatedNode;
use rigboot_tests::{Checks, Data, Site, assert_contains, program, project_file};
use rigboot_volumes::store::VolumeStore;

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
    site.data.shell("ln -s state/new.tar.zst inward");
    let inward = site.data.path("inward").display().to_string();
    assert_contains(&site.data.refusal(&["backup", &inward]), "would hold itself");
}

#[test]
fn the_nodes_links_are_restored_as_links_and_other_links_as_what_they_lead_to() {
    let site = Site::start_with_filler("backup-links", "allow_other_dhcp = true");
    site.data.shell(
        "mkdir -p checkout/etc config/files/groups config/env; echo A=1 >outside.env; cd config
        mkfifo pipe env/pipe ../checkout/pipe; ln -s ../../outside.env env/all.env; ln -s gone .#lock
        ln -s ../../checkout files/all; cd files/all/etc; echo text >file
        ln -s /lib/systemd/system/gone.service unit; ln -s ./file near; ln -s /usr/ far; ln -s loop loop
        ln -s $(printf 'long/%.0s' {1..40})name long; cd ..; mkdir opt
        ln -s ../../outside.env opt/copy; ln -s ../../config/env opt/folder",
    );
    let restored = Data::empty("backup-links-restored");
    restored.rigboot(&["restore", &back_up(&site.data)]);
    let listing = "cd config/files/all/etc; find . -printf '%p %y %l\\n' | sort";
    assert_eq!(restored.shell(listing), site.data.shell(listing));
    assert_eq!(restored.shell("cd config; stat -c %F files/all; cat env/*"), "directory\nA=1\n");
    let followed = restored.shell("cd config/files/all/opt; stat -c %F copy folder; cat copy");
    assert_eq!(followed, "regular file\ndirectory\nA=1\n");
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
        checks.run(&format!("{way}: it writes through a link, a pipe and a device"), || {
            let script = "mkdir $way.d; cd $way.d; mkdir far; : >far/.rigboot-draft-dead
                ln -s far/file link; ln -s link second; mkfifo pipe; mknod null c 1 3
                for turn in dangling existing; do $rigboot backup second; done
                cat pipe >piped & $rigboot backup pipe; wait
                $rigboot backup null; $rigboot backup /dev/stdout >output
                for file in far/file piped output; do tar -tf $file backup.json; done
                stat -c %F link second pipe null; stat -c %a far/file output; ls -A far";
            let kinds = "symbolic link\nsymbolic link\nfifo\ncharacter special file\n";
            assert_eq!(run(script), "backup.json\n".repeat(3) + kinds + "600\n600\nfile\n");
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

/// The contents are random, as those of a SquashFS seem to be.
fn publish(data: &Data, name: &str, seed: u64) -> Version {
    let store = VolumeStore::in_data_dir(data.layout());
    let draft = store.draft().unwrap();
    let mut contents = vec![0; 2_000_000];
    fastrand::Rng::with_seed(seed).fill(&mut contents);
    std::fs::write(draft.squashfs(), contents).unwrap();
    let description = Description { source: format!("./{name}"), ..Description::default() };
    store.publish(draft, &name.parse().unwrap(), description, seed).unwrap()
}

#[test]
fn volumes_are_restored_with_their_modes_and_checked_or_are_left_out_and_listed() {
    let site = Site::start_with_filler("backup-volumes", "allow_other_dhcp = true");
    let data = &site.data;
    let store = VolumeStore::in_data_dir(data.layout());
    let [old, current, model] =
        [("torch", 1), ("torch", 2), ("model", 3)].map(|(name, seed)| publish(data, name, seed));
    let listing = "cd artifacts; find volumes ! -name .lock -printf '%p %m\\n' | sort; cat volumes/*/* | cksum";
    let before = data.shell(listing);
    let draft = store.draft().unwrap();
    std::fs::write(draft.squashfs(), "half").unwrap();

    let restored = Data::empty("backup-volumes-restored");
    let restore =
        format!("umask 077; {:?} --data . restore {:?} 2>&1", program("rigboot"), back_up(data));
    assert!(!restored.shell(&restore).contains("warning"));
    assert_eq!(restored.shell(listing), before);

    for path in [store.squashfs_path(&old.id()), store.index_path(&model.id())] {
        data.shell(&format!("printf rot | dd of={path:?} conv=notrunc status=none"));
    }
    let damaged = data.path("damaged.tar.zst").display().to_string();
    assert_contains(&data.refusal(&["backup", &damaged]), "its SquashFS is damaged");
    data.rigboot(&["backup", "--allow-damaged", &damaged]);
    let warnings = Data::empty("backup-volumes-damaged").messages(&["restore", &damaged]);
    for (version, part) in [(old, "SquashFS"), (model, "index")] {
        let id = version.id().short();
        assert_contains(&warnings, &format!("volume {id} cannot be used: its {part} is damaged"));
    }
    assert!(!warnings.contains(&current.id().short()), "{warnings}");

    let small = data.path("small.tar.zst").display().to_string();
    data.rigboot(&["backup", "--no-volumes", &small]);
    let bare = Data::empty("backup-volumes-none");
    assert_contains(
        &bare.messages(&["restore", &small]),
        "for each:\n  model, from ./model\n  torch, from ./torch\n",
    );
    assert!(!bare.layout().volumes().exists());
}

#[test]
fn a_backup_holds_whole_versions_while_volumes_are_created_and_removed() {
    let site = Site::start_with_filler("backup-changing", "allow_other_dhcp = true");
    let data = &site.data;
    let [first, ..] = [("a", 1), ("b", 2), ("c", 3)].map(|(name, seed)| publish(data, name, seed));
    let mut backup = data.command(&["backup", "-"]).stdout(Stdio::piped()).spawn().unwrap();
    let mut pipe = backup.stdout.take().unwrap();
    // The rest of the backup is far smaller than a volume, so it now waits within the first.
    let mut archive = vec![0; 1_800_000];
    pipe.read_exact(&mut archive).unwrap();
    publish(data, "a", 4);
    let second = publish(data, "b", 5);
    VolumeStore::in_data_dir(data.layout()).remove(&"c".parse().unwrap()).unwrap();
    pipe.read_to_end(&mut archive).unwrap();
    assert!(backup.wait().unwrap().success());

    let restored = Data::empty("backup-changing-restored");
    let messages = restored.messages(&["restore", &data.write("head.tar.zst", archive)]);
    assert!(!messages.contains("warning"), "{messages}");
    let store = VolumeStore::in_data_dir(restored.layout());
    assert_eq!(store.list().unwrap(), [first, second.clone()]);
    assert_eq!(store.version(&second.id()).unwrap(), Some(second));
}
