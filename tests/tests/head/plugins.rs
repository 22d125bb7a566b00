//! Plugins that need no container: their conflicts, their fit, and imported archives.

use rigboot_formats::plugin::uses::{UsedPackage, Uses};
use rigboot_formats::plugin::{Needs, PluginInfo, PluginManifest};
use rigboot_formats::release::SignedRelease;
use rigboot_formats::{Hash, wire};
use rigboot_tests::filler::{Filler, plugin_named};
use rigboot_tests::node::SimulatedNode;
use rigboot_tests::plugins::{file_in, names};
use rigboot_tests::{Data, Site, assert_contains};
use serde_json::json;

#[test]
fn a_conflict_is_found_when_the_release_is_made() {
    let site = Site::start_with_filler("conflicts", "[[group]]\nname = 'a'\n[[group]]\nname = 'b'");
    let data = &site.data;
    let motd = |text: &str| format!("[[files]]\npath = '/etc/motd'\ntext = '{text}'");
    data.build_plugin("one", &motd("1"));
    data.build_plugin("two", &motd("2"));
    assert_contains(
        &data.refusal(&["release", "create"]),
        "plugins one and two conflict: they differ on /etc/motd;",
    );
    data.rigboot(&["release", "create", "--plugin", "one@a", "--plugin", "two@b"]);
    data.build_plugin("one", &format!("depends = ['two']\n{}", motd("1")));
    assert_eq!(
        names(&data.json(&["release", "create"])["plugins"]),
        ["amdgpu", "pog-miner", "two", "one"]
    );
    data.rigboot(&["plugin", "remove", "two"]);
    assert_contains(&data.refusal(&["release", "create"]), "plugin one depends on two");
}

#[test]
fn an_archive_is_imported_whole_or_refused_before_it_fills_anything() {
    let data = Data::with_filler("imports");
    let own = data.build_plugin("own", "[[files]]\npath = '/opt/own'\ntext = 'x'");
    std::fs::copy(data.blob_path(&own["archive"]), data.path("any.tar.zst")).unwrap();
    data.rigboot(&["plugin", "remove", "own"]);
    data.shell(
        "mkdir -p tree/lib && echo hello >tree/lib/greeting && tar -C tree -caf plain.tar.zst . && tar -C tree -czf whole.tar.gz lib
        head -c -4 whole.tar.gz >cut.tar.gz && head -c -4 any.tar.zst >cut.tar.zst && echo text >text.tar.gz
        tar -C tree -czPf climbs.tar.gz ../text.tar.gz
        truncate -s 5G zeros && { tar -c zeros || true; } | head -c 100000 | gzip >bomb.tar.gz; rm zeros",
    );
    let path = |name: &str| data.path(name).display().to_string();
    assert_eq!(data.json(&["plugin", "import", &path("any.tar.zst")])["archive"], own["archive"]);
    assert_eq!(
        file_in(
            &data,
            &data.json(&["plugin", "import", &path("plain.tar.zst")]),
            "usr/lib/greeting"
        ),
        "hello\n"
    );
    let before = data.shell("ls artifacts/*");
    for (name, cause) in [
        ("cut.tar.gz", "the archive is damaged"),
        ("cut.tar.zst", "the archive is damaged"),
        ("text.tar.gz", "the archive is damaged"),
        ("climbs.tar.gz", "could lead outside the root"),
        ("bomb.tar.gz", "it unpacks to more than the limit of 4000.0 MB"),
    ] {
        assert_contains(&data.refusal(&["plugin", "import", &path(name)]), cause);
    }
    assert_eq!(data.shell("ls artifacts/*"), before);
}

#[test]
fn a_plugin_goes_into_a_release_of_another_image_until_what_it_uses_changes() {
    let site = Site::start_with_filler("plugin-fit", "");
    let data = &site.data;
    let built_on = Some(Hash::of(b""));
    let info = |name| PluginInfo {
        needs: Needs { base: built_on, ..Needs::default() },
        ..plugin_named(name)
    };
    let libz = UsedPackage { version: "1".into(), files: Hash::of(b""), is_dependency: true };
    let uses = Uses { packages: [("libz".into(), libz)].into(), ..Uses::default() };
    Filler::new(data)
        .add_plugin_with(PluginManifest { uses: Some(uses), ..info("tool").into() }, 1);
    Filler::new(data).add_plugin(info("unrecorded"), 1);

    let change_image = |libz: &str| {
        let (mut image, base) = (data.manifest("images/default"), Hash::of(libz.as_bytes()));
        image["base"] = json!(base);
        data.write("artifacts/images/default.json", image.to_string());
        let libz =
            json!({"version": libz, "files": Hash::of(b""), "provides": [], "conflicts": []});
        let contents = json!({
            "base": base, "files": {}, "from_profile": [], "packages": {"libz": libz}, "accounts": [],
        });
        let origin = json!({"format": 1, "profile": "default", "contents": contents});
        data.write("artifacts/origins/default.json", origin.to_string());
        base
    };
    let release = |name| ["release", "create", "--promote", "--plugin", name];
    let base = change_image("1");
    assert_contains(&data.refusal(&release("unrecorded")), "an image with other packages");
    data.rigboot(&release("tool"));
    let node = SimulatedNode::join(&site, 1, &[]);
    let boot = node.begin_boot();
    let signed: SignedRelease =
        serde_json::from_str(&node.curl(&[], &wire::release_path(boot.release))).unwrap();
    let booted = signed.verify(&boot.signing_key, boot.release).unwrap();
    assert_eq!((booted.image.base, booted.plugins[0].plugin.info.needs.base), (base, Some(base)));

    change_image("2");
    let reason = "it depends on libz 1, and the image has 2";
    assert_contains(&data.refusal(&release("tool")), reason);
    assert_contains(&data.rigboot(&["plugin", "list"]), &format!("REBUILD: {reason}"));
}
