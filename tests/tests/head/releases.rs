//! Making, promoting and rolling back releases.

use rigboot_formats::release::SignedRelease;
use rigboot_formats::wire;
use rigboot_tests::node::SimulatedNode;
use rigboot_tests::{Site, assert_contains};

/// Checks the signature of the release that the node would boot, and returns its plugins.
fn offered(node: &SimulatedNode) -> String {
    let head = node.begin_boot();
    let signed: SignedRelease =
        serde_json::from_str(&node.curl(&[], &wire::release_path(head.release))).unwrap();
    let release = signed.verify(&head.signing_key, head.release).unwrap();
    let wholes = release
        .plugins
        .iter()
        .map(|entry| &entry.plugin.info)
        .filter(|info| info.part_of.is_none());
    Vec::from_iter(wholes.map(|info| info.name.as_str())).join(" ")
}

#[test]
fn promoting_and_rolling_back_move_one_groups_next_boot() {
    let mut site = Site::start_with_filler(
        "releases",
        "[[group]]\nname = 'canary'\nmacs = ['02:00:00:00:00:01']",
    );
    let nodes = [SimulatedNode::join(&site, 1, &[]), SimulatedNode::join(&site, 2, &[])];
    let both = || nodes.each_ref().map(offered);
    assert_eq!(
        site.data.json(&["release", "create"])["number"],
        1,
        "the same contents are the same release"
    );
    assert_eq!(site.data.json(&["release", "create", "--plugin", "pog-miner"])["number"], 2);
    assert_eq!(both(), ["amdgpu pog-miner"; 2]);

    site.data.rigboot(&["release", "promote", "2", "--group", "canary"]);
    assert_eq!(both(), ["pog-miner", "amdgpu pog-miner"]);
    site.data.rigboot(&["release", "create", "--no-plugins", "--promote", "--note", "bare"]);
    site.kill_head();
    site.start_head();
    assert_eq!(both(), ["pog-miner", ""]);
    assert_contains(&site.data.rigboot(&["release", "list"]), "bare");

    site.data.rigboot(&["release", "rollback"]);
    site.data.rigboot(&["release", "rollback", "--group", "canary"]);
    assert_eq!(both(), ["amdgpu pog-miner"; 2]);
    for (arguments, cause) in [
        (&["release", "rollback"][..], "no release to go back to"),
        (&["release", "promote", "9"], "there is no release 9"),
        (&["release", "promote", "2", "--group", "other"], "no [[group]] named other"),
        (&["release", "create", "--plugin", "absent"], "no plugin named absent"),
    ] {
        assert_contains(&site.data.refusal(arguments), cause);
    }
}
