//! Plugins beside and on top of each other, and what a recipe can do. No guest is needed.

use rigboot_tests::plugins::{file_in, names};
use rigboot_tests::{Data, assert_contains, program};
use serde_json::json;

#[test]
fn a_recipe_runs_on_its_dependencies_and_is_rebuilt_when_they_or_the_image_change() {
    let data = Data::new("rebuilds");
    data.rigboot(&["plugin", "remove", "amdgpu"]);
    let lower = data.recipe(
        "lower",
        "pack = 'destdir'\nrun = 'echo $PARAMETER_WORD | tee /litter $FACTS/version >$DESTDIR/word'\nparameters.word = 'usual'",
    );
    assert_contains(
        &data.refusal(&["plugin", "build", &lower, "--set", "wrod=x"]),
        "it takes word",
    );
    let built = data.json(&["plugin", "build", &lower, "--set", "word=$(first)"]);
    assert_eq!(built["version"], json!("$(first)"));
    assert_eq!(built["unpacked_size"], json!(4096));
    let above = data
        .build_plugin("above", "depends = ['lower']\nrun = 'cat /word - >/seen; uname -r >>/seen'");
    let mut image = data.manifest("images/default");
    assert_eq!(
        file_in(&data, &above, "seen"),
        format!("$(first)\n{}\n", image["kernel_release"].as_str().unwrap())
    );

    image["base"] = json!("00".repeat(32));
    data.write("artifacts/images/default.json", image.to_string());
    let listed = data.json(&["plugin", "list"]);
    assert_eq!([0, 1, 2].map(|index| listed[index]["stale"].is_string()), [true, true, false]);
    let rebuilt = data.json(&["plugin", "rebuild"]);
    assert_eq!(names(&rebuilt), vec!["lower", "above"]);
    assert_eq!(rebuilt[0]["version"], json!("$(first)"));

    data.rigboot(&["plugin", "build", &lower]);
    assert_contains(
        &data.rigboot(&["plugin", "list"]),
        "REBUILD: it was built on another build of plugin lower",
    );

    // `script` gives the shell a terminal.
    let shell = format!("{} plugin build --shell above.toml", program("rigboot").display());
    let typed = "echo $(cat /word) $(tty | cut -c -8) $(wc -w </tmp/rigboot/recipe); exit";
    let said = data.shell(&format!("export RIGBOOT_DATA=.; echo '{typed}' | {shell}; echo '{typed}' | script -qec '{shell}' /dev/null"));
    assert_contains(&said, "usual not a tt 7");
    assert_contains(&said, "usual /dev/pts 7");
    assert_contains(&data.rigboot(&["plugin", "list"]), "REBUILD");
}

#[test]
fn a_part_of_a_plugin_cannot_be_removed_by_itself() {
    let refusal = Data::new("remove-part").refusal(&["plugin", "remove", "amdgpu-polaris"]);
    assert_contains(&refusal, "a part of plugin amdgpu");
}

#[test]
fn modules_are_checked_and_can_be_signed() {
    let data = Data::new("modules");
    let image = data.manifest("images/default");
    let root = data.blob_path(&image["root"]);
    let kernel = image["kernel_release"].as_str().unwrap();
    data.shell(&format!(
        "unsquashfs -cat {} usr/lib/modules/{kernel}/kernel/drivers/net/ethernet/realtek/r8169.ko.xz | xz -d >debian.ko
        objcopy debian.ko bare.ko && xz --keep bare.ko
        sed 's/vermagic=6/vermagic=5/' bare.ko >old.ko
        sed 's/rtl8168h-2.fw/rtl8168h-9.fw/' bare.ko >needy.ko
        openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=Site -keyout site.key -outform DER -out site.der",
        root.display()
    ));
    let with = |file: &str| {
        format!("[[files]]\npath = '/lib/modules/{kernel}/updates/{file}'\nsource = '{file}'\n")
    };
    let empty = |path: &str| format!("[[files]]\npath = '{path}'\ntext = ''\n");
    let dkms = "run = '''mkdir -p p/DEBIAN; printf 'Package: x-dkms\\nVersion: 1\\nArchitecture: all\\n' >p/DEBIAN/control
        dpkg-deb --build p x.deb; dpkg --install x.deb'''";
    for (rest, cause) in [
        (
            with("old.ko"),
            format!("old.ko is for kernel 5{}, and the image has {kernel}", &kernel[1..]),
        ),
        (
            format!("modules = ['r8169', 'other']\n{}", with("bare.ko")),
            format!("promises the module other, and built none for kernel {kernel}"),
        ),
        (dkms.into(), format!("x-dkms built no module for kernel {kernel}")),
        (
            empty("/lib/firmware/nvidia/390.12/gsp.bin") + &empty("/lib/libcuda.so.390.25"),
            "gsp.bin is 390.12 and /usr/lib/libcuda.so.390.25 is 390.25".into(),
        ),
    ] {
        assert_contains(&data.refusal(&["plugin", "build", &data.recipe("driver", &rest)]), &cause);
    }
    let progress = data.messages(&["plugin", "build", &data.recipe("driver", &with("needy.ko"))]);
    for warning in ["needs it: rtl_nic/rtl8168h-9.fw", "Secure Boot will refuse r8169"] {
        assert_contains(&progress, warning);
    }
    assert_eq!(data.build_plugin("driver", &with("debian.ko"))["unsigned_modules"], json!([]));

    let recipe = data.recipe("driver", &with("bare.ko.xz"));
    let [key, certificate] =
        ["site.key", "site.der"].map(|name| data.path(name).display().to_string());
    let signing = |key| {
        ["plugin", "build", &recipe, "--signing-key", key, "--signing-certificate", &certificate]
    };
    assert_contains(&data.refusal(&signing(&certificate)), "cannot sign with");
    let signed = data.json(&signing(&key));
    assert_eq!(signed["unsigned_modules"], json!([]));
    data.shell(&format!(
        "tar -xOf {} --wildcards '*.ko.xz' | xz -d | tail -c +$(($(stat -c %s bare.ko) + 1)) | head -c -40 >signature
        openssl x509 -inform DER -in site.der -out site.pem
        openssl cms -verify -binary -inform DER -in signature -content bare.ko -certfile site.pem -CAfile site.pem -out /dev/null",
        data.blob_path(&signed["archive"]).display()
    ));
}

#[test]
fn an_image_that_gains_a_package_makes_only_the_plugins_stale_that_clash_with_it() {
    let data = Data::new("image-gains");
    data.link_shared("cache/bases");
    data.link_shared("cache/results");
    let install = |name: &str, version: u32| {
        format!(
            "cd $(mktemp -d); mkdir -p p/DEBIAN p/opt; echo {version} >p/opt/{name}
            printf 'Package: {name}\\nVersion: {version}\\nArchitecture: all\\n' >p/DEBIAN/control
            dpkg-deb --build p p.deb; dpkg --install p.deb; useradd --system {name}"
        )
    };
    data.build_plugin("older", &format!("run = '''{}'''", install("extra", 1)));
    let apart = data.build_plugin("apart", &format!("run = '''{}'''", install("apart", 1)));
    let profile = format!("extends = 'default'\nscripts = ['''{}''']", install("extra", 2));
    let said = data.messages(&["image", "build", &data.write("default.toml", profile)]);
    assert_contains(&said, "these plugins no longer fit: older;");
    assert_contains(&data.rigboot(&["plugin", "list"]), "it installs extra 1, and the image has 2");

    assert_contains(&data.messages(&["plugin", "build", "amdgpu"]), "plugin amdgpu is up to date");
    data.build_plugin("above", "depends = ['apart']\nrun = 'cat /opt/apart /opt/extra; id apart'");
    assert_eq!(data.manifest("plugins/apart")["archive"], apart["archive"]);
}
