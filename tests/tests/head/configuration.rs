//! Files in `config/` that are faulty, edited at once, or renamed.

use std::process::Stdio;

use rigboot_formats::wire::{self, Inventory, NodeSettings};
use rigboot_tests::node::SimulatedNode;
use rigboot_tests::{Data, Site, assert_contains, outputs_of, wait_for_text};

const RIG1: &str = "[[group]]\nname = 'lab'
    [[node]]\nmac = '02:00:00:00:00:01'\nname = 'rig1'\ngroup = 'lab'";

fn settings_of(node: &SimulatedNode) -> NodeSettings {
    let boot = node.begin_boot();
    node.block_on(async {
        node.register(&boot, Inventory::default()).await.get(wire::SETTINGS_PATH).await.unwrap()
    })
}

fn warnings(site: &Site) -> String {
    site.data.messages(&["release", "list"])
}

#[test]
fn no_template_brings_the_head_down_and_one_with_a_branch_for_each_node_works() {
    let site = Site::start_with_filler("templates", RIG1);
    let branches =
        String::from_iter((0..5000).rev().map(|n| format!("{{% elif node == 'rig{n}' %}}{n}")));
    site.data
        .write("config/files/all/table.j2", format!("{{% if false %}}{branches}{{% endif %}}"));
    site.wait_for_log("configuration applied");

    let holds_itself = "{% set ns = namespace() %}{% set ns.a = ns %}{{ ns == [ns][0].a }}{{ ns }}";
    let fills_memory = "{% set ns = namespace(a=[]) %}{% for n in range(999) %}\
        {% set ns.a = ns.a + ['x' * 50000000] %}{% endfor %}";
    let too_deep = format!("{{{{ 1{} }}}}", "+1".repeat(3_000_000));
    for (name, text) in [("itself", holds_itself), ("memory", fills_memory), ("deep", &too_deep)] {
        let path = site.data.write(&format!("config/files/all/{name}.j2"), text);
        let check = outputs_of(&mut site.command(&["check"]));
        assert_eq!(check.code, Some(1), "{name}: {}", check.both());
        assert_contains(&check.both(), &path);
        wait_for_text(&path, || warnings(&site));
        std::fs::remove_file(path).unwrap();
    }

    // No trial shows this fault, since it takes a node that has no files of its own.
    let for_one_node = format!("{{% if mac is endingwith(':02') %}}{holds_itself}{{% endif %}}");
    site.data.write("config/files/all/later.j2", for_one_node);
    wait_for_text("file /later", || site.data.rigboot(&["node", "show", "rig1"]));
    assert_contains(&SimulatedNode::join(&site, 2, &[]).script(), "cannot boot yet");
    let placed = settings_of(&SimulatedNode::join(&site, 1, &[])).environment.placed;
    assert_eq!((placed[1].path.as_str(), placed[1].text.as_str()), ("/table", "1"));
}

#[test]
fn a_site_with_faults_in_its_files_starts_and_then_takes_no_new_fault() {
    let mut site = Site::new(Data::with_filler("faulty-files"), RIG1);
    site.data.write("config/env/broken.sh", "fi");
    site.data.write("config/env/site.env", "URL=${HOST}/x");
    site.data.write("config/env/nodes/gone.env", "A=1");
    site.data
        .write("config/files/all/loop.j2", "{% set n = namespace() %}{% set n.a = n %}{{ n }}");
    site.data.shell(
        "echo 'ssh-ed25519 AAAAC3Nz me' >>config/authorized_keys; mkfifo config/env/pipe.env
        ln -s /dev/null config/files/all/masked",
    );
    let check = outputs_of(&mut site.command(&["check"]));
    assert_eq!(
        (check.code, check.both().matches("FAULT").count()),
        (Some(1), 5),
        "{}",
        check.both()
    );
    assert_eq!(outputs_of(&mut site.command(&["check", "--can-start"])).code, Some(0));

    site.start_head();
    wait_for_text("broken.sh: line 1: syntax error", || warnings(&site));
    site.data.write("config/env/new.sh", "done");
    wait_for_text("new.sh: line 1: syntax error", || warnings(&site));
    site.kill_head();
    site.start_head();
    assert_contains(&warnings(&site), "the head keeps its last good configuration");
    let environment = settings_of(&SimulatedNode::join(&site, 1, &[])).environment;
    // The filler image does not place links, so a script does.
    let names = Vec::from_iter(environment.files.iter().map(|file| file.name.as_str()));
    assert_eq!(names, ["links", "env/site.env"]);
}

#[test]
fn a_group_and_a_node_keep_everything_under_their_new_names() {
    let site = Site::start_with_filler("renames", RIG1);
    let data = &site.data;
    data.write("config/env/groups/lab.env", "A=1");
    data.write("config/env/nodes/rig1.env", "B=1");
    data.write("config/files/groups/lab/x", "");
    data.rigboot(&["release", "create", "--plugin", "pog-miner@lab"]);
    data.rigboot(&["release", "promote", "2", "--group", "lab"]);
    data.set_secret(&["key", "--group", "lab"], "kept");

    assert_contains(&data.rigboot(&["group", "rename", "lab", "den"]), "lab is now den");
    assert_contains(&data.refusal(&["group", "rename", "lab", "den"]), "nothing names a group lab");
    data.rigboot(&["node", "rename", "rig1", "gpu1"]);
    assert_contains(&data.rigboot(&["node", "list"]), "gpu1");
    let node = SimulatedNode::join(&site, 1, &[]);
    assert_eq!(node.identity(Inventory::default()), "gpu1 den key=kept");
    let shown = data.rigboot(&["node", "show", "gpu1"]);
    for wanted in ["release 2: current", "plugin pog-miner", "den.env", "gpu1.env", "file /x"] {
        assert_contains(&shown, wanted);
    }

    data.shell("sed -i s/den/loft/ config/rigboot.toml");
    let check = outputs_of(&mut site.command(&["check"])).both();
    assert_contains(&check, "no group named den, which has a release of its own");
    data.rigboot(&["group", "rename", "den", "loft"]);
    assert_eq!(data.json(&["release", "list"])[1]["current_for"][0], "loft");
    assert_eq!(warnings(&site), "");
}

#[test]
fn edits_at_the_same_time_all_last() {
    let listed = |n| format!("[[node]]\nmac = '02:00:00:00:01:0{n}'\nname = 'old{n}'\n");
    let site = Site::start_with_filler("edits-at-once", &String::from_iter((0..4).map(listed)));
    let mut commands = Vec::new();
    for n in 0..4 {
        let file =
            site.data.write(&format!("{n}.csv"), format!("mac,name\n02:00:00:00:02:0{n},new{n}"));
        commands.push(site.command(&["import", "nodes", &file]));
        commands.push(site.command(&[
            "node",
            "replace",
            &format!("old{n}"),
            &format!("02:00:00:00:03:0{n}"),
        ]));
    }
    let running =
        Vec::from_iter(commands.iter_mut().map(|own| own.stdout(Stdio::null()).spawn().unwrap()));
    running.into_iter().for_each(|mut command| assert!(command.wait().unwrap().success()));
    let settings = site.data.shell("cat config/rigboot.toml");
    let count = |part| settings.matches(&format!("02:00:00:00:{part}:")).count();
    assert_eq!(["01", "02", "03"].map(count), [0, 4, 4], "{settings}");
}
