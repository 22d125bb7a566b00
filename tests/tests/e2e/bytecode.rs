//! Python's bytecode in plugins and images, as Debian's Python judges it.

use std::path::{Path, PathBuf};

use rigboot_tests::{Data, assert_contains, debian};
use serde_json::Value;

/// Makes two modules in the current folder, and their bytecode as an import leaves it. `stale` then
/// changes and keeps its size.
const WRITE_MODULES: &str = "echo 'answer = 1' | tee fresh.py >stale.py
    touch -d @1735689600 stale.py
    $python -E -c 'import fresh, stale'
    echo 'answer = 2' >stale.py";

fn python_root() -> PathBuf {
    debian::root_with("trixie", "python3-minimal")
}

fn python() -> String {
    let root = python_root();
    let libraries = root.join("usr/lib/x86_64-linux-gnu");
    let [root, libraries] = [root, libraries].map(|path| path.display().to_string());
    format!("{libraries}/ld-linux-x86-64.so.2 --library-path {libraries} {root}/usr/bin/python3")
}

/// The lines of a recipe or a profile that bring the modules from this machine to `/opt/copied`.
fn copy_modules(data: &Data) -> &'static str {
    data.shell(&format!("mkdir -p copied; cd copied; python='{}'\n{WRITE_MODULES}", python()));
    "[[files]]\npath = '/opt/copied'\nsource = 'copied'"
}

#[track_caller]
fn assert_just_fresh_bytecode_is_used(data: &Data, folder: impl AsRef<Path>) {
    let log = data.shell(&format!(
        "cd {:?}; {} -B -v -c 'import fresh, stale; print(\"answers\", fresh.answer, stale.answer)' 2>&1",
        folder.as_ref(),
        python()
    ));
    assert_contains(&log, "/__pycache__/fresh.cpython-313.pyc matches");
    assert_contains(&log, "answers 1 2");
}

fn unpack(data: &Data, plugin: &Value, folder: &str) {
    let archive = data.blob_path(&plugin["archive"]);
    data.shell(&format!("mkdir {folder}; tar -C {folder} -xf {archive:?} opt"));
}

#[test]
fn a_plugins_bytecode_stays_valid_whether_it_is_copied_or_compiled() {
    let data = Data::new("bytecode-plugins");
    let files = copy_modules(&data);
    unpack(&data, &data.build_plugin("plain", files), "plain");
    assert_just_fresh_bytecode_is_used(&data, "plain/opt/copied");

    let recipe = format!(
        "run = '''\napt-get update; apt-get install --yes python3-minimal
        python=python3; mkdir /opt/compiled; cd /opt/compiled\n{WRITE_MODULES}\n'''\n{files}"
    );
    let built = data.build_plugin("run", &recipe);
    unpack(&data, &built, "run");
    assert_just_fresh_bytecode_is_used(&data, "run/opt/copied");
    assert_just_fresh_bytecode_is_used(&data, "run/opt/compiled");

    copy_modules(&data);
    let again = data.json(&["plugin", "build", "--refresh", &data.recipe("run", &recipe)]);
    assert_eq!(again["archive"], built["archive"]);
}

#[test]
#[ignore = "slow; make test-full runs it"]
fn an_images_bytecode_stays_valid() {
    let data = Data::for_image_builds("bytecode-image");
    let profile = format!(
        "extends = 'default'\nsize_limit_mb = 100\npackages = ['python3-minimal']
        scripts = ['''\npython=python3; mkdir /opt/compiled; cd /opt/compiled\n{WRITE_MODULES}\n''']\n{}",
        copy_modules(&data)
    );
    let image = data.json(&["image", "build", &data.write("default.toml", profile)]);
    data.shell(&format!("unsquashfs -dest root {:?} opt", data.blob_path(&image["root"])));
    assert_just_fresh_bytecode_is_used(&data, "root/opt/copied");
    assert_just_fresh_bytecode_is_used(&data, "root/opt/compiled");
}
