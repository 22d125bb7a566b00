//! `rigboot volume create` from folders and from saved images. No head runs.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use rigboot_tests::volume_builds::{
    LAYOUT, create, create_command, created_by, has_draft, run_in_mounted, squashfs_of,
};
use rigboot_tests::{Data, assert_contains, failure_of, outputs_of, program, wait_until};

#[test]
fn a_folder_is_readable_by_all_and_keeps_its_dates_and_its_inner_links() {
    let data = Data::empty("volume-folder");
    data.shell(
        r#"umask 077
        mkdir -p hub/blobs hub/snapshots/1/sub/empty outside && cd hub/snapshots/1
        echo weights >../../blobs/abc && ln -s ../../blobs/abc model && ln -s model alias
        echo text >../../../outside/f && ln -s f ../../../outside/g && chmod -R o+rX ../../../outside
        ln -s ../../../outside extra && ln -s "$PWD/sub" absolute && ln -s .. sub/up
        echo 'exit 0' >run && chmod 4700 run && chown 1234:1234 run && ln run again
        long=$(printf 'n%.0s' {1..200}) && echo long >"$long" && ln -s "../$long" sub/long
        echo odd >$'-a "b\n\xff*' && mkdir dev && echo kept >dev/f
        mkdir torch && echo "cuda: Optional[str] = '13.0'" >torch/version.py
        touch -d @1790000000 torch/version.py"#,
    );
    let version = create(&data, "model --from hub/snapshots/1");
    assert_eq!((&version["kind"], &version["cuda"]), (&"files".into(), &"13.0".into()));
    run_in_mounted(
        &data,
        &version,
        r#"[ "$(find . ! -user 0 -o ! -group 0 -o ! -perm -o=r -o -perm /6000 | wc -l)" = 0 ]
        [ "$(stat -c %a . sub/empty run model | xargs)" = '755 755 755 644' ]
        [ "$(stat -c %F model extra | xargs)" = 'regular file directory' ]
        [ "$(readlink alias absolute sub/up extra/g | xargs)" = 'model sub .. f' ]
        [ "$(cat -- alias extra/g sub/long $'-a "b\n\xff*' dev/f | xargs)" = 'weights text long odd kept' ]
        [ run -ef again ]
        [ "$(stat -c %Y torch/version.py)" = 1790000000 ]
        unsquashfs -s "$(realpath "$0")" | grep -A1 'Compression zstd' | grep 'compression-level 3'"#,
    );
    data.shell("cp -a hub/snapshots/1 hub/snapshots/2 && ln -sfn sub hub/snapshots/2/absolute");
    assert_eq!(create(&data, "copy --from hub/snapshots/2")["squashfs"], version["squashfs"]);
}

#[test]
fn the_same_folder_again_is_not_packed_but_takes_the_new_flags() {
    let data = Data::empty("volume-again");
    let folder = data.path("files").display().to_string();
    let again = |flags: &[&str]| {
        let mut command = data.command(&["volume", "create", "v", "--from", &folder]);
        outputs_of(command.args(flags)).both()
    };
    data.write("files/libcudart.so.12.4.127", "one");
    assert_contains(&again(&["--public"]), "needs CUDA 12.4; public");
    let said = again(&["--cuda", "none"]);
    for expected in [": unchanged", "no CUDA; for approved nodes", "was public and is no longer"] {
        assert_contains(&said, expected);
    }
    assert!(!said.contains("compressing"), "{said}");
    assert_contains(&again(&[]), "needs CUDA 12.4");
    assert_contains(&again(&["--cuda", "11.8"]), "needs CUDA 11.8");
    assert_contains(&again(&["--refresh"]), "compressing");

    data.shell("cd files && cp -a lib* ../before && echo -n two >lib* && touch -r ../before lib*");
    assert_contains(&again(&[]), ": replaces v@");
    let squashfs = squashfs_of(&data, &create(&data, "v --from files"));
    fs::write(&squashfs, "cut short").unwrap();
    assert_contains(&again(&[]), "compressing");
    assert_eq!(fs::read(squashfs).unwrap()[..4], *b"hsqs");
}

#[test]
fn a_faulty_folder_is_refused_and_the_last_version_stays() {
    let data = Data::empty("volume-faults");
    data.write("files/f", "");
    let version = create(&data, "v --from files");
    data.write("state/keys/signing.key", "");
    data.shell("mkdir beside && (umask 077 && echo key >beside/id_ed25519)");
    for (fault, complaint) in [
        ("ln -s absent x", "leads to \"absent\", which does not exist"),
        ("ln -s x x", "is part of a loop"),
        ("ln -s ../.. x", "which holds the link itself"),
        ("mkfifo x", "x\" is a pipe"),
        ("ln -s /dev/null x", "is a device, which a volume cannot hold; remove the link"),
        ("ln -s /proc/version x", "belongs to the kernel"),
        ("ln -s ../beside/id_ed25519 x", "id_ed25519\" is private"),
        ("ln -s ../beside x", "id_ed25519\" is private"),
        ("ln -s ../state/keys/signing.key x", "is in Rigboot's data directory"),
        ("mkdir -p x/$(printf 'd/%.0s' {1..100})", "over 100 folders deep"),
    ] {
        data.shell(&format!("cd files && rm -rf x && {fault}"));
        assert_contains(&failure_of(&mut create_command(&data, "v --from files")), complaint);
    }
    data.shell("rm -r files/x && mkdir empty");
    for (path, complaint) in [
        (".", "Rigboot's own keys"),
        ("state", "Rigboot's own keys"),
        ("empty", "is empty"),
        ("files/f", "not a folder"),
    ] {
        assert_contains(
            &failure_of(&mut create_command(&data, &format!("v --from {path}"))),
            complaint,
        );
    }
    assert_eq!(data.manifest("volumes/v/current"), version);
    assert!(!has_draft(&data));
}

#[test]
fn a_killed_build_leaves_the_last_version_and_no_draft() {
    let data = Data::empty("volume-killed");
    data.write("files/f", "");
    let version = create(&data, "v --from files");
    // This takes no room, and far longer to read than the test waits.
    data.shell("truncate --size 1T files/f");
    let mut build = create_command(&data, "v --from files").stderr(Stdio::null()).spawn().unwrap();
    wait_until("mksquashfs writes", || !data.shell("find artifacts -name squashfs").is_empty());
    build.kill().unwrap();
    build.wait().unwrap();
    data.shell("rm files/f");
    wait_until("the draft is gone", || !has_draft(&data));
    assert_eq!(data.manifest("volumes/v/current"), version);
}

/// Makes three layers, one in each compression.
const LAYERS: &str = r#"
    mkdir -p 1/{bin,opaque,home/me,dev,private/tmp,var} 2/opaque 3/bin
    echo tool >1/bin/tool && chown 1234:5678 1/bin/tool 1/home/me && chmod 4750 1/bin/tool
    setfattr -n user.note -v 0x610a00 1/bin/tool && setfattr -n user.empty 1/bin/tool
    setfattr -n security.capability -v 0x010000020a200000000000000000000000000000 1/bin/tool
    setfattr -n user.overlay.opaque -v y 1/home && chmod 700 1/home/me
    touch -d @1790000000 1/bin/tool && ln 1/bin/tool 1/bin/same && ln 1/bin/tool 1/bin/first
    ln -s "/bin/$(printf 'n%.0s' {1..150})" 1/long && ln -s ../private/tmp 1/var/tmp
    touch 1/gone 1/opaque/old 1/.rigboot-image.json && mknod 1/dev/null c 1 3
    touch 2/.wh.gone 2/opaque/{.wh..wh..opq,new} 3/bin/.wh.first
    tar --xattrs --xattrs-include='*' --sort=name -C 1 -czf 1.tar.gz .
    tar -C 2 --zstd -cf 2.tar.zst . && tar -C 3 -cf 3.tar .
    layout oci amd64 1.tar.gz 2.tar.zst 3.tar
"#;

#[test]
fn an_image_keeps_its_settings_owners_links_and_attributes_in_every_saved_form() {
    let data = Data::empty("volume-image");
    data.shell(&format!("{LAYOUT}{LAYERS}"));
    let version = create(&data, "layout --image oci");
    assert_eq!((&version["kind"], &version["cuda"]), (&"image".into(), &"12.4".into()));
    let settings = run_in_mounted(
        &data,
        &version,
        r#"[ "$(stat -c '%a %u:%g %h %Y' bin/tool)" = '4750 1234:5678 2 1790000000' ]
        [ bin/tool -ef bin/same ]
        [ "$(cat bin/same)" = tool ]
        [ "$(stat -c '%a %u' home/me tmp . | xargs)" = '700 1234 1777 0 755 0' ]
        [ "$(getfattr -d -m - -e hex bin/tool | grep -c -e user.note=0x610a00 -e user.empty -e capability=0x010000020a20)" = 3 ]
        [ "$(getfattr -d home | wc -l)" = 0 ]
        [ "$(readlink long)" = "/bin/$(printf 'n%.0s' {1..150})" ]
        [ "$(readlink var/tmp)" = ../private/tmp ]
        [ "$(find bin opaque dev -mindepth 1 | sort | xargs)" = 'bin/same bin/tool opaque/new' ]
        [ "$(echo *)" = 'bin dev etc home long opaque private proc run sys tmp var volumes work' ]
        cat .rigboot-image.json"#,
    );
    let expected = serde_json::json!({
        "format": 1,
        "environment": {"A": "b=c", "CUDA_VERSION": "12.4.1"},
        "working_directory": "/work",
        "entrypoint": [],
        "command": ["sh"],
    });
    assert_eq!(serde_json::from_str::<serde_json::Value>(&settings).unwrap(), expected);

    data.shell(
        r#"tar -C oci -cf oci.tar . && gzip --keep oci.tar
        mkdir saved && cp 1.tar.gz 2.tar.zst 3.tar config.json saved && mkdir saved/d && ln -s ../3.tar saved/d/layer.tar
        echo '[{"Config": "config.json", "Layers": ["1.tar.gz", "2.tar.zst", "d/layer.tar"]}]' >saved/manifest.json
        tar -C saved -cf saved.tar ."#,
    );
    for (number, form) in ["oci.tar", "oci.tar.gz", "saved", "saved.tar"].iter().enumerate() {
        let other = create(&data, &format!("form{number} --image {form}"));
        assert_eq!(other["squashfs"], version["squashfs"], "{form}");
    }
    let again = outputs_of(&mut create_command(&data, "layout --image oci.tar"));
    assert_eq!((again.code, again.stderr.as_str()), (Some(0), ""));
}

#[test]
fn an_image_that_is_damaged_or_for_another_processor_is_refused() {
    let data = Data::empty("volume-bad-image");
    data.shell(&format!(
        r#"{LAYOUT}
        echo contents >f && tar -cf layer f && layout arm arm64 layer && layout damaged amd64 layer
        tar -C damaged -cf cut.tar . && truncate -s 9000 cut.tar
        sed -i s/contents/CONTENTS/ damaged/blobs/sha256/*
        tar -cf climbing --transform 's,^,../,' -P f && layout outside amd64 climbing
        truncate -s 1M holes && echo >>holes && tar --format=gnu -Scf holey holes && layout sparse amd64 holey"#
    ));
    for (image, complaint) in [
        ("arm", "the image is for linux/arm64, and nodes run linux/amd64"),
        ("damaged", "it is damaged"),
        ("cut.tar", "cannot read cut.tar: the archive is"),
        ("outside", "could lead outside the root"),
        ("sparse", "stored as a sparse file"),
        ("f", "neither an OCI layout nor"),
        ("absent.tar", "No such file"),
    ] {
        let mut command = create_command(&data, &format!("v --image {image}"));
        assert_contains(&failure_of(&mut command), complaint);
    }
    assert_eq!(data.shell("ls -A --ignore=.lock artifacts/volumes"), "");
}

#[test]
fn folders_and_images_need_no_root_and_the_data_directory_is_left_out() {
    const USER: u32 = 60123;
    // The user may be unable to reach the project's own folder.
    let home = tempfile::tempdir().unwrap();
    fs::set_permissions(&home, fs::Permissions::from_mode(0o755)).unwrap();
    fs::copy(program("rigboot"), home.path().join("rigboot")).unwrap();
    let place = Data(home.path().into());
    place.shell(&format!(
        "{LAYOUT}{LAYERS} chmod -R a+rX oci && mkdir files && touch files/f && chown -R {USER} files"
    ));
    let data = Data(place.path("files/data"));
    let as_user = |line: &str| {
        let mut command = Command::new(place.path("rigboot"));
        command.uid(USER).gid(USER).current_dir(&home).env("RIGBOOT_DATA", &data.0);
        command.args(["--json", "volume", "create"]).args(line.split(' '));
        command
    };
    let image = created_by(&mut as_user("image --image oci"));
    let tool =
        run_in_mounted(&data, &image, "stat -c '%a %u:%g' bin/tool; getfattr -m security bin/tool");
    assert!(tool.starts_with("4750 1234:5678\n") && tool.contains("security.capability"), "{tool}");
    let folder = created_by(&mut as_user("folder --from files"));
    assert_eq!(run_in_mounted(&data, &folder, "stat -c '%n %u' *"), "f 0\n");

    place.shell(
        "echo secret >files/closed && chmod 600 files/closed && touch r.txt && chmod 644 r.txt",
    );
    assert_contains(
        &failure_of(&mut as_user("folder --from files")),
        "closed\": Permission denied",
    );
    assert_contains(&failure_of(&mut as_user("python --pip r.txt")), "--pip needs root");
}
