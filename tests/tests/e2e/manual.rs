//! The manual: its links lead somewhere, its commands exist, and its examples run.

use std::fs;
use std::path::PathBuf;

use rigboot_lab::{Network, output_of};
use rigboot_tests::agent::{QUICK_PROOFS, Rig};
use rigboot_tests::{Data, Site, assert_contains, program, project_file};

use crate::interfaces::{PROGRAMS, help, subcommands};

fn pages() -> Vec<(PathBuf, String)> {
    let docs = fs::read_dir(project_file("docs")).unwrap().map(|entry| entry.unwrap().path());
    let paths = docs.filter(|path| path.is_file()).chain([project_file("README.md")]);
    paths.map(|path| (path.clone(), fs::read_to_string(path).unwrap())).collect()
}

fn page(name: &str) -> String {
    fs::read_to_string(project_file(&format!("docs/{name}.md"))).unwrap()
}

/// Each heading's anchor, with the lines below it.
fn sections(text: &str) -> Vec<(String, Vec<&str>)> {
    let (mut all, mut is_fenced) = (Vec::<(String, Vec<&str>)>::new(), false);
    for line in text.lines() {
        is_fenced ^= line.starts_with("```");
        if line.starts_with('#') && !is_fenced {
            let title = line.trim_start_matches(['#', ' ']).to_lowercase().replace(' ', "-");
            all.push((title.replace(|c: char| !c.is_alphanumeric() && c != '-', ""), Vec::new()));
        } else {
            all.last_mut().unwrap().1.push(line);
        }
    }
    all
}

/// An indented line, without the explanation beside it.
fn as_command(line: &str) -> Option<&str> {
    line.strip_prefix("    ")?.trim_start().split("  ").next()
}

fn toml_blocks(text: &str) -> Vec<&str> {
    text.split("```toml\n").skip(1).map(|rest| rest.split("```").next().unwrap()).collect()
}

#[test]
fn every_link_leads_to_a_file_and_a_heading_and_the_readme_lists_every_page() {
    let readme = fs::read_to_string(project_file("README.md")).unwrap();
    let mut broken = Vec::new();
    for (path, text) in pages() {
        let targets = text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap());
        for target in targets.filter(|target| !target.starts_with("https://")) {
            let (file, anchor) = target.split_once('#').unwrap_or((target, ""));
            let file = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            let has_anchor = |text: String| sections(&text).iter().any(|(own, _)| own == anchor);
            if !(file.exists()
                && (anchor.is_empty() || fs::read_to_string(file).is_ok_and(has_anchor)))
            {
                broken.push(format!("{}: {target}", path.display()));
            }
        }
        if !path.ends_with("README.md") {
            assert_contains(&readme, &format!("](docs/{}) |", path.file_name().unwrap().display()));
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

/// The first subcommand or flag in a command that its program does not have.
fn unknown_word(command: &str) -> Option<String> {
    let own = command.split(" -- ").next()?.split(" | ").next()?;
    let words = own.split([' ', '[', ']']).filter(|word| !word.is_empty());
    let mut words = words
        .map(|word| word.trim_start_matches("./"))
        .skip_while(|word| word.ends_with('$') || *word == "sudo");
    let mut path = vec![words.next().filter(|name| PROGRAMS.contains(name))?];
    let mut usage = help(&path);
    for word in words {
        let choices = subcommands(&usage);
        if word.starts_with("--") {
            if !usage.split([' ', '\n']).any(|flag| flag == word) {
                return Some(word.into());
            }
        } else if choices.contains(&word) {
            path.push(word);
            usage = help(&path);
        } else if !choices.is_empty() && !own.contains(" --") {
            // The wrapper passes these on to Slurm.
            return (!["srun", "sbatch"].contains(&word)).then(|| word.into());
        }
    }
    None
}

#[test]
fn every_command_and_flag_that_the_pages_show_exists() {
    assert_eq!(unknown_word("./rigboot node list [--colour]").unwrap(), "--colour");
    assert_eq!(unknown_word("rigboot release launch 2").unwrap(), "launch");
    let mut unknown = Vec::new();
    for (path, text) in pages() {
        let quoted = text.lines().flat_map(|line| line.split('`').skip(1).step_by(2));
        for command in text.lines().filter_map(as_command).chain(quoted) {
            unknown
                .extend(unknown_word(command).map(|word| format!("{path:?}: {word} in {command}")));
        }
    }
    assert!(unknown.is_empty(), "{unknown:#?}");
}

#[test]
fn the_settings_that_the_pages_show_are_accepted() {
    let (data, network) = (Data::empty("manual-settings"), Network::new(None).unwrap());
    network.run("ip link add eth1 up type bridge").unwrap();
    network.run("ip address add 10.0.0.1/24 dev eth1").unwrap();
    data.shell(&format!(
        "install -D {:?} config/pdu-hook.sh",
        project_file("examples/pdu-hook.sh")
    ));
    for name in [
        "configuration",
        "fleet",
        "install",
        "monitoring",
        "peers",
        "proof-of-gpu",
        "proof-of-space",
        "your-worker",
    ] {
        let text = page(name);
        assert!(!toml_blocks(&text).is_empty(), "{name} shows no settings");
        for block in toml_blocks(&text) {
            data.write("config/rigboot.toml", block);
            let mut check = network.command(program("rigboot"));
            output_of(check.arg("--data").arg(&data.0).args(["check", "--interface", "eth1"]))
                .unwrap();
        }
    }
}

/// Types a section's commands, without their optional parts, into a shell in the data directory.
#[track_caller]
fn follow(data: &Data, name: &str, anchor: &str) -> String {
    let text = page(name);
    let (_, lines) = sections(&text).into_iter().find(|(own, _)| own == anchor).unwrap();
    let commands =
        lines.into_iter().filter_map(as_command).filter(|line| !line.contains("--follow"));
    let script = Vec::from_iter(commands.map(|line| line.split(" [").next().unwrap())).join("\n");
    // Rates on a shared machine say nothing.
    let script = script.replace("release rollout", "release rollout --slower 100");
    let programs = program("rigboot").parent().unwrap().to_owned();
    data.shell(&format!("export PATH={programs:?}:$PATH RIGBOOT_DATA=$PWD; set -x\n{script}"))
}

#[test]
fn the_pages_take_an_operator_from_a_worker_to_its_rollout() {
    let entries = "[[group]]\nname = 'rack1'\n[[node]]\nmac = '02:00:00:00:00:01'\nname = 'rig001'\ngroup = 'rack1'";
    let site = Site::start(
        "manual-worker",
        &format!("allow_other_dhcp = true\n{entries}\n{QUICK_PROOFS}"),
    );
    let (data, rig) = (&site.data, Rig::switch_on(&site, 1, Default::default()));
    rig.wait_for_state(&site, "up");
    data.write("key.txt", "a secret");
    data.shell(&format!("ln -s {:?} examples", project_file("examples")));
    follow(data, "your-worker", "your-own-worker");
    assert_eq!(data.json(&["release", "list"])[1]["current_for"][0], "rack1");
    assert_contains(&rig.settings.lock().unwrap().last().unwrap().to_string(), "pool.example:4444");
    assert_contains(&follow(data, "fleet", "secrets"), "pool-key");
    assert_contains(&follow(data, "monitoring", "getting-in"), "prometheus");
    assert_contains(&follow(data, "rollouts", "garbage-collection"), "dropped no release");
}

#[test]
fn the_job_file_and_the_layout_that_the_pages_show_work() {
    let data = Data::empty("manual-files");
    data.write("job.toml", toml_blocks(&page("jobs"))[0]);
    data.write("textures/wood", "");
    data.write("frame.sh", r#"echo "quality $PARAMETER_QUALITY"; exit 1"#);
    let ended =
        data.command(&["job", "submit", "--local", "job.toml"]).current_dir(&data.0).output();
    assert_contains(&String::from_utf8_lossy(&ended.unwrap().stdout), "| quality 9");

    data.write("layout.toml", toml_blocks(&page("weights"))[0]);
    let shape =
        |name| format!(r#""0.{name}_proj.weight": {{"dtype": "F32", "shape": [256, 256]}}"#);
    data.write("shapes.json", format!("{{{}}}", ["q", "k", "v", "down"].map(shape).join(",")));
    let plan = "plan shapes.json --senders 1 --receivers 2 --receive-layout layout.toml --json";
    let plan = data.shell(&format!("{:?} {plan}", program("rigboot-weights")));
    let plan: serde_json::Value = serde_json::from_str(&plan).unwrap();
    assert_eq!(plan["receiver_links"][0], 3 * 128 * 256 * 2 + 256 * 128 + 2 * 4);
}

#[test]
#[ignore = "slow; make test-full runs it"]
fn the_profile_and_the_recipe_that_the_pages_show_build_and_are_released() {
    let groups = "[[group]]\nname = 'rack1'\n[[group]]\nname = 'rack2'";
    let site = Site::start("manual-builds", &format!("allow_other_dhcp = true\n{groups}"));
    let data = &site.data;
    data.rigboot(&["plugin", "build", &data.write("burn.toml", toml_blocks(&page("plugins"))[0])]);
    assert_contains(&follow(data, "plugins", "releases"), "burn@rack1,rack2");
    let image =
        data.json(&["image", "build", &data.write("site.toml", toml_blocks(&page("images"))[0])]);
    assert!(image["packages"]["htop"].is_string());
}
