//! Loads configuration directories with environments, files and links.

use rigboot_formats::Name;
use rigboot_formats::environment::Environment;

use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::Result;
use rigboot_delivery::files;

use super::{Config, ConfigSource, NodeIdentity, Overrides};

/// A text that begins with `-> ` makes a link, and `|` a pipe. `CONFIG` in a link stands for
/// the directory.
pub fn write_all(data: &Path, files: &[(&str, &str)]) {
    let config = data.join("config");
    for (path, text) in files {
        let path = config.join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        match text.strip_prefix("-> ") {
            Some(target) => {
                symlink(target.replace("CONFIG", config.to_str().unwrap()), path).unwrap()
            }
            None if *text == "|" => {
                nix::unistd::mkfifo(&path, nix::sys::stat::Mode::S_IRWXU).unwrap()
            }
            None => files::replace(path, 0o644, text).unwrap(),
        }
    }
}

fn load(extra: &[(&str, &str)]) -> Result<Config> {
    let data = tempfile::tempdir()?;
    let settings =
        "[[group]]\nname = 'lab'\n[[node]]\nmac = '02:00:00:00:00:01'\nname = 'one'\ngroup = 'lab'";
    write_all(data.path(), &[&[("rigboot.toml", settings)], extra].concat());
    ConfigSource::new(data.path(), Overrides::default()).load()
}

fn of_node_one(config: &Config) -> Environment {
    environment_of(config, "02:00:00:00:00:01", "lab".parse().unwrap())
}

#[track_caller]
fn assert_one_fault(files: &[(&str, &str)], expected: &str) -> Config {
    let config = load(files).unwrap();
    let faults = &config.findings.faults;
    assert!(faults.len() == 1 && faults[0].contains(expected), "{faults:?}");
    config
}

fn environment_of(config: &Config, mac: &str, group: Name) -> Environment {
    let mac = mac.parse().unwrap();
    let subject = NodeIdentity { mac, name: config.nodes.name_of(mac), group, address: None };
    config.environment_for(&subject).unwrap()
}

#[test]
fn the_narrowest_file_is_placed_and_a_template_is_filled_in() {
    let config = load(&[
        ("env/site.env", "POOL=<a&b>"),
        ("files/all/etc/x.html", "{{ all }}"),
        ("files/all/root/.bashrc", "hidden"),
        ("files/all/root/.bashrc~", "backup"),
        (
            "files/groups/lab/etc/x.html.j2",
            "\u{feff}{{ node }} {{ env.POOL }} {{ env.NO | default(7) }}\r\n",
        ),
        ("files/etc/stray", ""),
    ])
    .unwrap();
    let placed = |group: &str| {
        let placed = environment_of(&config, "02:00:00:00:00:01", group.parse().unwrap()).placed;
        Vec::from_iter(placed.iter().map(|file| format!("{}={}", file.path, file.text)))
    };
    assert_eq!(placed("lab"), ["/etc/x.html=one <a&b> 7\n", "/root/.bashrc=hidden"]);
    assert_eq!(placed("default")[0], "/etc/x.html={{ all }}");
    assert!(config.findings.warnings[0].contains("files/etc/stray is ignored"));
}

#[test]
fn a_faulty_template_is_named_with_its_line() {
    for (text, cause) in [
        ("\n{% if %}", "a.j2:2: syntax error"),
        ("\n\n{{ env.POOL }}", "a.j2:3: undefined value"),
        ("{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}", "fuel"),
        ("{% for a in range(2000) %}{{ 'x' * 1000 }}{% endfor %}", "over 1000000 bytes"),
    ] {
        let error = format!("{:#}", load(&[("files/nodes/one/a.j2", text)]).err().unwrap());
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn environment_files_apply_from_the_widest_to_the_narrowest() {
    let paths = [
        "env/a.env",
        "env/b.SH",
        "env/groups/Lab.env",
        "env/nodes/02-00-00-00-00-01.sh",
        "env/nodes/one.env",
    ];
    let strays = ["env/notes.txt", "env/groups/other.env", "env/nodes/two.env"];
    let config =
        load(&Vec::from_iter(paths.iter().chain(&strays).rev().map(|path| (*path, "A=1"))))
            .unwrap();
    let names = |mac: &str, group: Name| {
        Vec::from_iter(environment_of(&config, mac, group).files.into_iter().map(|file| file.name))
    };
    assert_eq!(names("02:00:00:00:00:01", "lab".parse().unwrap()), paths);
    assert_eq!(names("02:00:00:00:00:02", Name::default()), paths[..2]);
    assert!(config.findings.warnings[0].contains("env/notes.txt is ignored"));
    for (stray, fault) in strays[1..].iter().zip(&config.findings.faults) {
        assert!(fault.contains(&format!("{stray} is for no node")), "{fault}");
    }
    assert_eq!(config.findings.faults.len(), 2);
}

#[test]
fn a_template_sees_extended_values_and_writes_json() {
    let config = load(&[
        ("env/a.env", "CUDA=/opt/cuda\nNOTE='a \"b\"'"),
        ("env/groups/lab.env", "PATH=$CUDA/bin:$PATH"),
        ("env/nodes/one.env", "PATH=/$RIGBOOT_NODE:$PATH"),
        ("files/all/x.j2", "{% macro json(x) %}{{ x | tojson }}{% endmacro %}{{ json(env.NOTE) }} {{ env.PATH | default('') }}"),
    ])
    .unwrap();
    let text = &of_node_one(&config).placed[0].text;
    assert!(text.starts_with(r#""a \"b\"" /one:/opt/cuda/bin:/usr/local/sbin:"#), "{text}");
}

#[test]
fn what_would_stop_a_boot_is_a_fault() {
    let config =
        assert_one_fault(&[("env/a.sh", "A=1\nif x; then\nfi")], "a.sh: line 3: syntax error");
    assert_eq!(of_node_one(&config).files, []);

    let [a, b, c] = ["A", "B", "C"].map(|name| format!("{name}={}", "x".repeat(40_000)));
    assert_one_fault(
        &[("env/a.env", &a), ("env/groups/lab.sh", &b), ("env/nodes/one.env", &c)],
        "env/a.env, env/groups/lab.sh, env/nodes/one.env make an environment of over 100000",
    );
    let overridden =
        load(&[("env/a.env", &a), ("env/groups/lab.env", &a), ("env/nodes/one.env", &a)]);
    assert_eq!(overridden.unwrap().findings.faults, [""; 0]);
    assert_one_fault(&[("env/a.env", &"A=x$A$A\n".repeat(5000))], "over 100000");

    assert_one_fault(
        &[("files/all/etc/x", ""), ("files/groups/lab/etc/x/y", "")],
        "has /etc/x/y, and also a file or link /etc/x",
    );
}

#[test]
fn a_link_stays_a_link_unless_it_can_only_mean_a_file_of_the_head() {
    let config = load(&[
        ("common/motd", "shared"),
        ("common/name.j2", "{{ node }}"),
        ("common/lab/etc/issue", "lab"),
        ("files/groups/lab", "-> ../../common/lab"),
        ("files/all/etc/a.service", "unit"),
        ("files/all/etc/wants/a", "-> ../a.service"),
        ("files/all/etc/wants/b", "-> /lib/systemd/system/none.service"),
        ("files/all/etc/wants/c", "-> CONFIG/files/all/etc/a.service"),
        ("files/all/etc/wants/d", "-> /dev/null"),
        ("files/all/etc/wants/e", "-> .."),
        ("files/all/etc/motd", "-> ../../../common/motd"),
        ("files/all/etc/name.j2", "-> CONFIG/common/name.j2"),
    ])
    .unwrap();
    assert_eq!(config.findings.faults, [""; 0]);
    let Environment { placed, links, .. } = of_node_one(&config);
    assert_eq!(
        Vec::from_iter(placed.iter().map(|file| format!("{}={}", file.path, file.text))),
        ["/etc/a.service=unit", "/etc/issue=lab", "/etc/motd=shared", "/etc/name=one"]
    );
    assert_eq!(
        Vec::from_iter(links.iter().map(|link| link.target.as_str())),
        ["../a.service", "/lib/systemd/system/none.service", "/etc/a.service", "/dev/null", ".."]
    );
}

#[test]
fn what_else_lies_in_a_checkout_reaches_no_node_and_stops_nothing() {
    let config = load(&[
        ("files/.git/objects/ab", "\0"),
        ("files/all/.gitignore", "*~"),
        ("files/all/opt/tool/.git/index", "\0"),
        ("files/all/opt/tool/__pycache__/x.pyc", "\0"),
        ("files/all/etc/.motd.swo", "\0"),
        ("files/all/etc/.#motd", "-> me@host.1"),
        ("files/all/etc/motd.orig", "old"),
        ("files/all/etc/pipe", "|"),
        ("files/all/root/.gitconfig", "wanted"),
        ("env/pipe.env", "|"),
    ])
    .unwrap();
    assert_eq!(config.findings.faults, [""; 0]);
    assert_eq!(config.findings.warnings.iter().filter(|own| own.contains("a pipe")).count(), 2);
    let Environment { placed, links, .. } = of_node_one(&config);
    assert_eq!((placed.len(), placed[0].path.as_str(), links), (1, "/root/.gitconfig", vec![]));

    for (path, text, fault) in [
        ("files/all/logo.png", "\0", "put a binary file into a plugin"),
        ("files/all/x", "a\n<<<<<<< HEAD\n=======\n>>>>>>> b\n", "x:2: resolve this conflict"),
        ("files/all/x", "-> ../../gone", "x: cannot read it, or what it links to"),
        (&format!("files/all{}", "/x".repeat(21)), "", "folders may nest 20 deep"),
        ("files/nodes/two/etc/x", "", "files/nodes/two is for no node"),
        ("rates.toml", "[gpu.'10de:2684@old']\ntops = 1", "has no group named old"),
    ] {
        assert_one_fault(&[(path, text)], fault);
    }
    for path in ["authorized_keys", "rates.toml"] {
        assert!(load(&[(path, "|")]).err().unwrap().to_string().ends_with("a plain file"));
    }
}

#[test]
fn a_file_or_link_that_cannot_do_what_it_seems_to_gets_a_warning() {
    let on_the_head = tempfile::NamedTempFile::new().unwrap();
    for (path, text, warning) in [
        ("env/.env", "A=1", "it is hidden"),
        ("env/groups/lab/a.env", "A=1", "env/groups/lab is ignored"),
        ("files/all/a", "-> b.j2", "no `.j2` on the node"),
        ("files/all/a", "-> files/all", "relative to its link"),
        ("files/all/a", &format!("-> {}", on_the_head.path().display()), "the head's file"),
    ] {
        let warnings = load(&[(path, text)]).unwrap().findings.warnings;
        assert!(warnings[0].contains(warning), "{warnings:?}");
    }
}

#[test]
fn a_node_cannot_use_the_variables_of_a_group_that_it_is_not_in() {
    let files = [("env/groups/default.env", "POOL=1"), ("env/nodes/one.env", "URL=${POOL}")];
    assert_one_fault(&files, "one.env:1: URL: no earlier line sets POOL");
}

#[test]
fn no_key_is_a_warning() {
    let config = load(&[("authorized_keys", "# none\n")]).unwrap();
    assert!(config.findings.warnings[0].starts_with("nobody can log in"));
}
