//! Plugins that need no container: their conflicts, their fit, and imported archives.

use std::fs::{self, File};
use std::process::{Command, Stdio};

use rigboot_formats::command::output_of;
use rigboot_formats::plugin::uses::{UsedPackage, Uses};
use rigboot_formats::plugin::{ArchiveMember, MemberKind, Needs, PluginInfo, PluginManifest};
use rigboot_formats::release::SignedRelease;
use rigboot_formats::{Hash, wire};
use rigboot_tests::filler::{Filler, plugin_named};
use rigboot_tests::node::SimulatedNode;
use rigboot_tests::plugins::{file_in, names};
use rigboot_tests::{Data, Site, assert_contains, failure_of, outputs_of, program, wait_for_text};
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
    fs::copy(data.blob_path(&own["archive"]), data.path("any.tar.zst")).unwrap();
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

/// Imports an archive under a cap on processor time, which quadratic work exceeds, and on memory.
fn capped_import(data: &Data, archive: &str, memory: &str) -> Command {
    let mut command = Command::new("prlimit");
    command
        .args(["--cpu=60", &format!("--data={memory}")])
        .arg(program("rigboot"))
        .current_dir(&data.0);
    command.args(["--data", ".", "plugin", "import", archive]);
    command
}

#[test]
fn a_small_archive_takes_little_time_and_memory_whatever_it_describes() {
    let data = Data::with_filler("import-limits");
    let pack = |name: &str, count: usize, path: &dyn Fn(usize) -> String| {
        let mut tar = tar::Builder::new(Vec::new());
        for number in 0..count {
            let member = ArchiveMember::new(path(number), MemberKind::File { size: 0 }, 0o644);
            member.append_to(&mut tar, std::io::empty()).unwrap();
        }
        data.write(name, tar.into_inner().unwrap());
    };
    pack("deep.tar", 10, &|number| format!("opt/{}{number}", "d/".repeat(2000)));
    pack("bushy.tar", 2600, &|number| format!("opt/{number}/{}f", "d/".repeat(97)));
    pack("long.tar", 1, &|_| format!("opt/{}", "n".repeat(900_000)));
    pack("deepest.tar", 2000, &|number| format!("opt/{}{number}", "folder/".repeat(98)));
    data.shell(
        "mkdir -p tree/{opt,etc} && truncate -s 1M tree/opt/holes && echo >>tree/opt/holes
        for format in gnu posix; do tar -C tree --format=$format -Scf $format.tar opt; done
        tar -C tree -c opt | zstd --long=30 >window.tar.zst
        mkdir -p tree/usr/lib/modules/1 && head -c 500M /dev/zero | zstd >tree/usr/lib/modules/1/a.ko.zst
        tar -C tree -czf module.tar.gz usr
        seq 200000 >tree/etc/passwd && tar -C tree -czf users.tar.gz etc && mkfifo pipe.tar",
    );
    for (archive, cause) in [
        ("deep.tar", "is over 100 folders deep"),
        ("bushy.tar", "it has more than the limit of 250000 files and folders"),
        ("long.tar", "is over 4095 bytes long"),
        ("gnu.tar", "\"opt/holes\" is stored as a sparse file"),
        ("posix.tar", "\"opt/holes\" is stored as a sparse file"),
        ("window.tar.zst", "the limit for the compression window is 128 MiB"),
        ("users.tar.gz", "its /etc/passwd is larger than the limit of 1.0 MB"),
        ("module.tar.gz", "a.ko.zst is no kernel module"),
        ("pipe.tar", "is not a file"),
    ] {
        assert_contains(&failure_of(&mut capped_import(&data, archive, "400000000")), cause);
    }
    // zstd reserves buffers for each core when it packs, although it leaves them untouched.
    output_of(&mut capped_import(&data, "deepest.tar", "unlimited")).unwrap();
}

#[test]
fn the_files_of_an_ordinary_users_tar_go_to_root() {
    let data = Data::with_filler("import-owners");
    data.shell(
        "install -D --mode=664 --owner=1000 --group=1000 /dev/null tree/etc/cron.d/tidy
        tar -C tree -czf mine.tar.gz etc/cron.d/tidy",
    );
    let archive = data.path("mine.tar.gz").display().to_string();
    let import = |flags: &[&str]| {
        let said = outputs_of(data.command(&["plugin", "import", &archive]).args(flags)).stderr;
        let blob = data.blob_path(&data.manifest("plugins/mine")["archive"]);
        (said, data.shell(&format!("tar --numeric-owner -tvf {} etc/cron.d/tidy", blob.display())))
    };
    let (said, listing) = import(&[]);
    assert_contains(&listing, "-rw-r--r-- 0/0 ");
    assert_contains(&said, "plugin mine: root replaces the owner 1000:1000 on 1 of its files");
    assert_contains(&import(&["--keep-owners"]).1, "-rw-rw-r-- 1000/1000 ");
}

#[test]
fn a_mistake_is_refused_while_another_build_runs_and_a_good_build_says_that_it_waits() {
    let data = Data::with_filler("build-lock");
    data.shell("mkdir -p cache ../build-lock-site/conf && printf 'plugin slow' >cache/lock");
    let lock = File::open(data.path("cache/lock")).unwrap();
    lock.lock().unwrap();
    let good = data.recipe("good", "delete = ['/etc/issue']");
    let (broken, text) = (data.recipe("broken", "rnu = 'true'"), data.write("a.tar.gz", "text"));
    let site = data.path("../build-lock-site").display().to_string();
    data.shell("mkdir -p $(printf 'd/%.0s' {0..100}) && tar -cf deep.tar d");
    let deep = data.path("deep.tar").display().to_string();
    let signed = ["plugin", "build", &good, "--signing-key", &text, "--signing-certificate", &text];
    for (arguments, cause) in [
        (&["plugin", "build", "nvidai"][..], "there is no recipe nvidai"),
        (&["plugin", "build", &broken], "broken.toml:3:"),
        (&["plugin", "build", "nvidia", "--set", "a=1"], "it has no parameter \"a\""),
        (&["plugin", "build", &good, "--image", "other"], "there is no image named other"),
        (&["plugin", "build", &good, "--depends", "slower"], "depends on slower"),
        (&signed, "cannot sign with"),
        (&["plugin", "import", "gone.tar.gz"], "cannot read gone.tar.gz"),
        (&["plugin", "import", &text], "the archive is damaged"),
        (&["plugin", "import", &deep], "is over 100 folders deep"),
        (&["plugin", "remove", "gone"], "there is no plugin named gone"),
        (&["image", "build", "gone.toml"], "cannot read gone.toml"),
        (&["image", "build", &broken], "broken.toml:3:"),
        (&["image", "build", "--out", &text], "--out needs a directory"),
        (&["import", "coinboot", "gone"], "cannot read gone"),
        (&["import", "coinboot", &site, "--image", "other"], "there is no image named other"),
        (&["volume", "create", "v", "--from", "gone"], "gone"),
    ] {
        let mut command = Command::new("timeout");
        command.arg("60").arg(program("rigboot")).env("RIGBOOT_DATA", &data.0).args(arguments);
        let said = failure_of(&mut command);
        assert!(said.contains(cause) && !said.contains("waiting"), "{arguments:?}: {said}");
    }

    // A dependency that the other build is making is no mistake.
    let mut waiting = data.command(&["plugin", "build", &good, "--depends", "slow"]);
    let log = File::create(data.path("log")).unwrap();
    let mut waiting = waiting.stdout(Stdio::null()).stderr(log).spawn().unwrap();
    let said = || fs::read_to_string(data.path("log")).unwrap();
    wait_for_text("waiting for the build of plugin slow in", said);
    Filler::new(&data).add_plugin(plugin_named("slow"), 1);
    drop(lock);
    assert!(waiting.wait().unwrap().success(), "{}", said());
}

#[test]
fn the_sources_beside_coinboots_recipes_are_copied_without_complaint() {
    let (data, old) = (Data::with_filler("coinboot-sources"), Data::empty("coinboot-sources-site"));
    let dhcp = "dhcp-range=10.77.3.10,10.77.3.100,6h\ndhcp-option=option:router, 10.77.0.2";
    old.write("server/conf/dnsmasq/coinboot.conf", dhcp);
    old.write("plugins/src/tool/tool.yaml", "archive_name: tool\nversion: 1\nrun: make");
    old.write("plugins/src/tool/upstream/.golangci.yml", "run:\n  timeout: 5m");
    old.write("plugins/src/broken.yaml", "archive_name: broken\nrun: [");
    let report = data.json(&["import", "coinboot", &old.0.display().to_string()]);
    let left = report.as_array().unwrap().iter().filter(|item| item["outcome"] == "left");
    assert_eq!(Vec::from_iter(left.map(|item| &item["source"])), ["plugins/src/broken.yaml"]);
    assert!(data.path("config/coinboot/plugins/src/tool/upstream/.golangci.yml").exists());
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
