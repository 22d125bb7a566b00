//! Builds that are cached, fail or are killed.

use std::process::Command;

use rigboot_formats::command::output_of;
use rigboot_lab::{Network, Process};
use rigboot_tests::{
    Checks, Data, assert_contains, failure_of, program, shared_builds, test_data, wait_until,
};
use serde_json::Value;

/// Starts a build, and kills it once it is under way.
fn kill_once(data: &Data, arguments: &[&str], under_way: impl Fn() -> bool) {
    let mut build = Process::start(&mut data.command(arguments), &data.path("killed.log")).unwrap();
    wait_until("the build is under way", || {
        build.require_running().unwrap();
        under_way()
    });
}

#[test]
fn a_failed_killed_or_oversized_image_build_leaves_the_last_good_image() {
    let data = Data::new("image-builds");
    data.link_shared("cache/bases");
    let good = data.manifest("images/default");
    let profile = |rest: &str| data.write("default.toml", format!("extends = 'default'\r\n{rest}"));
    let mut checks = Checks::default();
    for (rest, cause) in [
        ("pakages = []", "default.toml:2: unknown key `pakages`; did you mean `packages`?"),
        ("[[files]]\npath = '/x'\nsource = 'absent'", "default.toml:2: cannot read"),
        ("modules.boot = ['no_such_nic']", "has no module like \"no_such_nic\""),
        ("scripts = ['echo last words; false']", "| last words"),
    ] {
        checks.run(cause, || {
            assert_contains(&data.refusal(&["image", "build", &profile(rest)]), cause)
        });
    }
    let hanging = profile("scripts = ['touch /hanging; sleep 9999']");
    kill_once(&data, &["image", "build", &hanging], || {
        data.path("cache/scratch/root/hanging").exists()
    });

    let own =
        "root = 'zram'\nexclude = ['/usr/bin/ssh']\nscripts = ['tr a-z A-Z </etc/motto >/etc/loud']
        [[files]]\npath = '/etc/motto'\ntext = 'prove it'";
    let complaint =
        data.refusal(&["image", "build", &profile(&format!("size_limit_mb = 50\n{own}"))]);
    assert_contains(&complaint, "over its limit of 50.0 MB");
    assert_contains(&complaint, "MB  libc6");
    assert_eq!(data.manifest("images/default"), good);

    assert_contains(
        &data.messages(&["image", "build", &profile(own)]),
        "image default is up to date",
    );
    let image = data.manifest("images/default");
    assert_eq!(image["root_mode"], "zram");
    assert_ne!(image["base"], good["base"], "plugins must be tried on the new files");
    let root = data.blob_path(&image["root"]);
    assert_eq!(
        output_of(
            Command::new("unsquashfs").arg("-cat").arg(&root).args(["etc/loud", "etc/machine-id"])
        )
        .unwrap(),
        "PROVE IT"
    );
    let listing = output_of(Command::new("unsquashfs").arg("-l").arg(&root)).unwrap();
    assert!(!listing.contains("/usr/bin/ssh\n") && !listing.contains("ssh_host_"));
    assert_contains(&listing, "/r8169.ko");
    assert_contains(&listing, "/rtl_nic/rtl8168h-2.fw");
}

#[test]
fn a_failed_or_killed_recipe_leaves_the_last_good_plugin_and_no_container() {
    let data = Data::new("plugin-builds");
    let recipe =
        |rest: &str| data.write("recipe.toml", format!("name = 'tool'\nversion = '1'\n{rest}"));
    let files_only =
        recipe("[[files]]\npath = '/bin/tool'\ntext = 'x'\nmode = '0750'\nowner = '7:8'");
    output_of(data.command(&["plugin", "build", &files_only]).env("DOCKER_HOST", "unix:///absent"))
        .unwrap();
    let good = data.manifest("plugins/tool");
    let listing =
        output_of(Command::new("tar").arg("-tvf").arg(data.blob_path(&good["archive"]))).unwrap();
    assert!(listing.lines().next().unwrap().ends_with(".rigboot-plugin.json"), "{listing}");
    assert!(
        listing
            .lines()
            .any(|line| line.starts_with("-rwxr-x--- 7/8") && line.ends_with(" usr/bin/tool")),
        "{listing}"
    );

    let mut checks = Checks::default();
    for (rest, cause) in [
        (
            "[[files]]\npath = '/../x'\ntext = ''",
            "recipe.toml:3: the path \"/../x\" could lead outside the root",
        ),
        (
            "[[files]]\npath = '/lib/modules/5.0/x.ko'\ntext = ''",
            "is for kernel 5.0, and the image has 6.",
        ),
        ("[[files]]\npath = '/var/run/x'\ntext = ''", "/run is mounted over it"),
        ("[[files]]\npath = '/etc/ssh'\ntext = ''", "/etc/ssh is a directory in the image"),
        ("enable = ['absent']", "`enable` names absent.service, which neither"),
        ("run = 'echo last words; exit 7'", "status 7\n  | last words"),
    ] {
        checks.run(cause, || {
            assert_contains(&data.refusal(&["plugin", "build", &recipe(rest)]), cause)
        });
    }
    let hangs = || output_of(Command::new("pgrep").args(["-fx", "sleep 98765"])).is_ok();
    kill_once(&data, &["plugin", "build", &recipe("run = 'sleep 98765'")], hangs);
    wait_until("the container has ended with the build", || !hangs());
    assert_eq!(data.manifest("plugins/tool"), good);
}

#[test]
fn an_unchanged_plugin_is_not_built_again() {
    assert_contains(
        &shared_builds().messages(&["plugin", "build", "amdgpu"]),
        "plugin amdgpu is up to date",
    );
}

#[test]
fn a_build_without_a_container_engine_says_so() {
    let data = Data::new("no-engine");
    let mut build = data.command(&["plugin", "build", &data.recipe("x", "run = 'true'")]);
    assert_contains(
        &failure_of(build.env("DOCKER_HOST", "unix:///absent")),
        "rigboot: plugin x: this needs a container engine",
    );
}

#[test]
fn a_build_that_cannot_reach_the_mirror_says_so() {
    let data = Data::new("no-mirror");
    let no_mirror = "rigboot: the package mirror cannot be reached";
    let isolated = Network::new(None).unwrap();
    let mut offline = isolated.command(program("rigboot"));
    assert_contains(
        &failure_of(offline.env("RIGBOOT_DATA", &data.0).args(["image", "build"])),
        no_mirror,
    );
    let dead_mirror = "run = 'echo deb http://127.0.0.1:1/ trixie main >/etc/apt/sources.list; apt-get update; apt-get install htop'";
    assert_contains(&data.refusal(&["plugin", "build", &data.recipe("x", dead_mirror)]), no_mirror);
}

#[test]
fn a_build_that_fills_the_disk_says_so() {
    let data = Data::new("no-room");
    let small_cache = r#"mkdir -p "$RIGBOOT_DATA/cache"
        mount -t tmpfs -o size=20m none "$RIGBOOT_DATA/cache" && exec "$@""#;
    let mut build = Command::new("unshare");
    build.args(["--mount", "sh", "-c", small_cache, "sh"]).env("RIGBOOT_DATA", &data.0);
    build.arg(program("rigboot")).args(["plugin", "build", &data.recipe("x", "run = 'true'")]);
    assert_contains(&failure_of(&mut build), "rigboot: a disk is full; make room in");
}

#[test]
fn two_builds_of_a_container_recipe_are_the_same_bytes() {
    let data = Data::new("same-plugin");
    let build = || data.json(&["plugin", "build", "--refresh", &test_data("everything")]);
    let first = build();
    assert_eq!(first["archive"], build()["archive"]);
    assert_contains(first["packages"]["attr"].as_str().unwrap(), "2.");
}

#[test]
#[ignore = "slow; make test-full runs it"]
fn two_builds_of_the_default_profile_are_the_same_bytes_and_a_new_kernel_rebuilds_amdgpu() {
    let [one, other] = [Data::empty("same-image"), Data::new("same-image-elsewhere")];
    let image = one.json(&["image", "build"]);
    assert_eq!(image, other.json(&["image", "build"]));
    assert!(image["packages"]["systemd"].is_string() && image["packages"]["ipxe"].is_string());

    let profile =
        other.write("default.toml", "extends = 'default'\nkernel = 'linux-image-rt-amd64'");
    let kernel = other.json(&["image", "build", &profile])["kernel_release"].clone();
    assert_ne!(kernel, image["kernel_release"]);
    assert_contains(&other.rigboot(&["plugin", "list"]), "REBUILD: it was built for kernel 6.");
    let rebuilt = other.json(&["plugin", "rebuild"]);
    assert_eq!(rebuilt[0]["needs"]["kernel"], kernel);
    assert_eq!(rebuilt[1], Value::Null);
    assert!(!other.rigboot(&["plugin", "list"]).contains("REBUILD"));
}
