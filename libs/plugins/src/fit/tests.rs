use std::process::Command;

use rigboot_formats::Hash;
use rigboot_formats::command::output_of;
use rigboot_formats::plugin::{
    ArchiveMember, MemberKind, PluginInfo, PluginManifest, RecordChanges, archive,
};

use super::*;

/// `package NAME VERSION [FIELD]` installs a package with one library, or upgrades it.
const IMAGE: &str = r#"
    mkdir -p etc/old usr/lib/modules/6 var/lib/dpkg/info var/lib/dpkg/stanzas
    package() {
        printf 'Package: %s\nVersion: %s\n%s\n\n' "$1" "$2" "${3:-Section: libs}" >var/lib/dpkg/stanzas/$1
        echo "$2" >usr/lib/$1.so; echo /usr/lib/$1.so >var/lib/dpkg/info/$1:amd64.list
    }
    package libc6 1; package libz 1; package sshd 1; package mawk 1 'Provides: awk'
    echo root:x:0:0 >etc/passwd; printf 'root:x:0:\nrender:x:990:\n' >etc/group
    echo 1 | tee etc/motd etc/shared etc/old/a usr/lib/modules/6/usb.ko usr/lib/modules/6/modules.dep
"#;

fn image(change: &str) -> ImageContents {
    let root = tempfile::tempdir().unwrap();
    let script =
        format!("umask 022{IMAGE}{change}\ncat var/lib/dpkg/stanzas/* >var/lib/dpkg/status");
    output_of(Command::new("sh").args(["-ec", &script]).current_dir(&root)).unwrap();
    let written = ["etc/motd", "etc/passwd", "var/lib/dpkg/status"].map(String::from).into();
    // Only a profile's `exclude` or a script of it would remove a file.
    let pruning = Hash::of(&[u8::from(change.contains("rm "))]);
    contents::describe(root.path(), Hash::of(change.as_bytes()), written, None, pruning).unwrap()
}

/// Returns the archive of a plugin that has some of everything.
fn plugin(is_built_in: bool, adjust: fn(&mut PluginManifest)) -> Vec<u8> {
    let paths =
        ["etc/shared", "lib/tool.so", "usr/lib/modules/6/gpu.ko", "usr/lib/modules/6/modules.dep"];
    let members = paths.map(|path| ArchiveMember {
        gid: 990,
        ..ArchiveMember::new(path, MemberKind::File { size: 2 }, 0o644)
    });
    let mut manifest = PluginManifest::from(PluginInfo::new("test".parse().unwrap(), "1"));
    manifest.info.unpacked_size = members.iter().map(ArchiveMember::footprint).sum();
    manifest.deletions = vec!["etc/old".into()];
    manifest.dpkg.installed = vec![
        "Package: tool\nVersion: 2\nDepends: gawk | awk\nProvides: clock\nBreaks: old (<< 3)"
            .into(),
    ];
    let set = ["munge:x:989:0", "nfs:x:500:0", "ops:x:1000:0"].map(String::from).into();
    manifest.records.insert("etc/passwd".into(), RecordChanges { set, ..Default::default() });
    adjust(&mut manifest);
    let build = Build {
        manifest: &manifest,
        members: &members,
        libraries: ["libz.so"].into(),
        script: "useradd --system --uid=500 nfs",
        is_built_in,
        kernel_release: "6",
    };
    manifest.uses = build.uses(&image(""));
    let mut writer = archive::Writer::new(Vec::new(), &manifest).unwrap();
    members.iter().for_each(|member| writer.append(member, &b"2\n"[..]).unwrap());
    writer.finish().unwrap()
}

fn verdict(plugin: &[u8], change: &str) -> String {
    compare::check(plugin, &image(change), "6")
        .map_or_else(|error| error.to_string(), |()| "fits".into())
}

#[test]
fn a_plugin_fits_until_something_that_it_uses_changes() {
    let plugin = plugin(false, |_| {});
    for (change, expected) in [
        ("package htop 1", "fits"),
        ("package sshd 2", "fits"),
        ("package tool 2", "fits"),
        ("package old 3", "fits"),
        (
            "echo >etc/new; echo | tee usr/lib/modules/6/nic.ko >usr/lib/modules/6/modules.dep",
            "fits",
        ),
        ("echo chrony:x:989:0 >>etc/passwd", "fits"),
        ("package libc6 2", "it depends on libc6 1, and the image has 2"),
        ("package libz 2", "it depends on libz 1, and the image has 2"),
        ("package mawk 2", "it depends on mawk 1, and the image has 2"),
        ("rm var/lib/dpkg/stanzas/sshd", "it may use sshd, which the image no longer has"),
        ("rm usr/lib/sshd.so", "it may use sshd, whose files the image has changed or left out"),
        (
            "package sshd 2; rm usr/lib/sshd.so",
            "it may use sshd, which has another version, while the profile's `exclude` or `scripts` have changed too",
        ),
        ("package tool 3", "it installs tool 2, and the image has 3"),
        ("package old 2", "it installs tool, which conflicts with the image's old"),
        (
            "package ntp 1 'Conflicts: clock'",
            "it installs tool, which conflicts with the image's ntp",
        ),
        ("echo 3 >etc/shared", "it replaces /etc/shared, which has changed in the image"),
        ("echo 3 >usr/lib/tool.so", "it would replace /usr/lib/tool.so, which is new in the image"),
        ("echo >etc/old/b", "it would delete /etc/old/b, which is new in the image"),
        ("echo 3 >etc/motd", "it may use /etc/motd, which has changed in the image"),
        (
            "rm usr/lib/modules/6/usb.ko",
            "it may use /usr/lib/modules/6/usb.ko, which the image no longer has",
        ),
        (
            "sed -i s/render/kvm/ etc/group",
            "it uses GID 990, which belonged to render and now belongs to kvm",
        ),
        (
            "echo web:x:1000:0 >>etc/passwd",
            "it gives ops the UID 1000, and the image gives web the UID 1000",
        ),
        (
            "echo nfs:x:501:0 >>etc/passwd",
            "it gives nfs the UID 500, and the image gives nfs the UID 501",
        ),
    ] {
        assert_eq!(verdict(&plugin, change), expected, "{change}");
    }
}

#[test]
fn a_built_in_recipe_reads_none_of_the_profiles_files() {
    assert_eq!(verdict(&plugin(true, |_| {}), "echo 3 >etc/motd"), "fits");
}

#[test]
fn a_plugin_that_changes_the_images_packages_fits_no_other_image() {
    let removes: fn(&mut PluginManifest) = |own| own.dpkg.removed.push("sshd:amd64".into());
    let upgrades =
        |own: &mut PluginManifest| own.dpkg.installed.push("Package: sshd\nVersion: 2".into());
    for adjust in [removes, upgrades] {
        assert!(verdict(&plugin(true, adjust), "package htop 1").contains("other packages"));
    }
}
