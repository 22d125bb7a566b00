//! Backups of a running head, and what `restore` accepts.

use rigboot_formats::wire::Inventory;
use rigboot_tests::agent::{QUICK_PROOFS, Rig};
use rigboot_tests::node::SimulatedNode;
use rigboot_tests::{Checks, Data, Site, assert_contains};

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
