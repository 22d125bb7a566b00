//! Plugins that need no container: conflicts between them, and imported archives.

use rigboot_tests::plugins::{file_in, names};
use rigboot_tests::{Data, Site, assert_contains};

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
