use rigboot_formats::wire::Inventory;
use rigboot_tests::{Data, Site, assert_contains};

use crate::inventory::{identity, set_secret};
use crate::operations::new_token;
use rigboot_tests::agent::{QUICK_PROOFS, Rig};
use rigboot_tests::stand_in::StandIn;

#[test]
fn a_restored_head_is_the_same_head_and_takes_its_running_nodes_back() {
    let mut site = Site::start("backup", &format!("allow_other_dhcp = true\n{QUICK_PROOFS}"));
    let (rig, other) =
        (Rig::switch_on(&site, 1, Inventory::default()), StandIn::join(&site, 2, &[]));
    set_secret(&site.data, &["key", "--all"], "kept");
    site.data.rigboot(&["node", "approve", &other.mac.to_string()]);
    site.data.rigboot(&["release", "create", "--no-plugins"]);
    new_token(&site, &["reader"]);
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
    let (before, backup) = (records(&site), site.data.path("head.tar.zst").display().to_string());
    site.data.rigboot(&["backup", &backup]);
    assert_eq!(site.data.shell("stat -c %a head.tar.zst"), "600\n");
    assert_contains(&site.data.refusal(&["restore", &backup]), "is not empty");

    let restored = Data::empty("backup-restored");
    site.data.shell("head -c -2 head.tar.zst >cut.tar.zst; mkdir newer; tar -C newer -xf head.tar.zst backup.json state");
    rusqlite::Connection::open(site.data.path("newer/state/rigboot.db"))
        .unwrap()
        .pragma_update(None, "user_version", 99)
        .unwrap();
    site.data.shell("tar -C newer --zstd -cf newer.tar.zst backup.json state/rigboot.db state/keys/{signing,tls}.key");
    for (file, cause) in [
        ("cut.tar.zst", "cut short"),
        ("newer.tar.zst", "a newer Rigboot wrote it"),
        ("key.pub", "no backup"),
    ] {
        assert_contains(
            &restored.refusal(&["restore", &site.data.path(file).display().to_string()]),
            cause,
        );
        assert_eq!(restored.shell("find . -type f"), "");
    }
    restored.rigboot(&["restore", &backup]);

    site.kill_head();
    site.data = restored;
    site.start_head();
    assert_eq!(rig.wait_for_state(&site, "up"), node);
    assert_eq!(records(&site), before);
    // Only the holder of a lease gets a script.
    assert_eq!(identity(&other, Inventory::default()), "rig-020000000002 default key=kept");
    assert_eq!(
        site.data.json(&["release", "create"])["number"],
        1,
        "every artifact is there, and the key signs as before"
    );
}
