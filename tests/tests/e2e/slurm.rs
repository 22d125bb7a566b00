//! Jobs through real Slurm: on stand-ins, and on guests with the real plugin.

use rigboot_formats::wire::Inventory;
use rigboot_lab::{Boot, MachineSpec, Process, output_of};
use rigboot_tests::agent::{QUICK_PROOFS, Rig, with_cards};
use rigboot_tests::browser::{Browser, ENTER};
use rigboot_tests::{PATIENCE, Site, assert_contains, cluster, eventually, project_file};

use crate::jobs::{PICTURE_IS_RIGHT, SMALL_RENDER};
use crate::operations::new_token;

/// Makes all that this node renders a negative.
const CORRUPT: &str = r#"
    printf '#!/bin/sh\n/usr/bin/pamcut "$@" | pnminvert\n' >/usr/local/bin/pamcut
    chmod 755 /usr/local/bin/pamcut
"#;

/// Its later subtasks wait for the file `go`. Each run that ends leaves a line in `ran`.
const WAITING_JOB: &str = r#"
    name = 'waiting'
    command = ['sh', '-c', '''
        until [ $RIGBOOT_SUBTASK -lt 6 ] || [ -e /data/notes/go ]; do
            touch /data/notes/$RIGBOOT_NODE-waits; sleep 0.2
        done
        echo $RIGBOOT_SUBTASK $RIGBOOT_NODE >>/data/notes/ran
        printf '%s %s %s' $RIGBOOT_SUBTASK "$(id -un)" "$PARAMETER_TEXT" >out.txt''']
    subtasks = 16
    parameters.text = '$(reboot) `x` "; *'
    output = [{ name = 'out.txt' }]
"#;

fn wait_for_job(site: &Site, number: &str, wanted: &str) {
    let status =
        || output_of(&mut site.data.command(&["job", "status", number])).unwrap_or_default();
    eventually(PATIENCE / 2, || status().contains(wanted).then_some(()));
    assert_contains(&status(), wanted);
}

fn assert_a_cheat_is_caught_drained_and_named(site: &Site, cheat: &str) {
    let said = site
        .as_user(&format!("{SMALL_RENDER}rigboot job submit render/job.toml\n{PICTURE_IS_RIGHT}"));
    assert_eq!(said.matches("CAUGHT").count(), 1, "{said}");
    assert_contains(&said, &format!("CAUGHT {cheat}: subtask "));
    site.wait_for_sinfo(&format!(
        "{cheat} drain rigboot: it returned a wrong result: job 1, subtask "
    ));
    assert_contains(&site.data.rigboot(&["node", "show", cheat]), "it returned a wrong result");
}

fn pardon_in_the_dashboard(site: &Site) {
    let browser = Browser::open(&site.network, &site.data.0);
    browser.go_to(&format!(
        "http://127.0.0.1:8473/#token={}",
        new_token(site, &["operator", "--admin"])
    ));
    browser.wait_for_text("rig3");
    browser.tab_to("Jobs");
    browser.press(ENTER);
    browser.wait_for_text("✕ Caught rig3: subtask ");
    browser.screenshot(&site.data.path("jobs.png"));
    browser.tab_to("Pardon");
    browser.press(ENTER);
    browser.wait_for_text("3 of 4 nodes take jobs");
    assert_eq!(browser.errors(), [""; 0]);
}

fn assert_refusals(site: &Site) {
    let submit = |rest: &str| {
        site.data.write(
            "odd.toml",
            format!("name = 'odd'\nsubtasks = 1\noutput = [{{ name = 'out' }}]\n{rest}"),
        );
        site.try_as_user("rm -rf odd-results; rigboot job submit odd.toml").unwrap_err().to_string()
    };
    let reputations = || {
        let nodes = site.data.json(&["job", "nodes"]).as_array().unwrap().clone();
        Vec::from_iter(nodes.iter().map(|node| node["reputation"].as_f64().unwrap()))
    };
    let before = reputations();
    assert_contains(
        &submit("command = ['true']\nverify.redundant.copies = 4"),
        "needs 4 nodes, and the fleet has 3",
    );
    assert_contains(
        &submit("command = ['true']\nresources.cpus = 4000"),
        "the fleet has 0 with its resources",
    );
    // Its last attempt does not wait for a node that the operator has drained.
    site.as_user("scontrol update NodeName=rig3 State=DRAIN Reason=fan");
    assert_contains(&submit("command = ['sh', '-c', 'echo no licence; exit 3']"), "| no licence");
    assert_eq!(reputations(), before);
    site.as_user("scontrol update NodeName=rig3 State=UNDRAIN");
}

/// A proof and a rollout each wait for a plain Slurm job, and say so.
fn assert_jobs_are_not_disturbed(site: &Site, rig: &Rig) {
    let rounds = || site.node(rig.mac)["proofs"].as_array().unwrap().len();
    let hold = "rm -f notes/go; sbatch -w rig1 -o /dev/null --wrap 'until [ -e /data/notes/go ]; do sleep 0.2; done'";
    let before = rounds();
    site.as_user(hold);
    site.wait_for_sinfo("rig1 mix");
    let _proof = Process::start(
        &mut site.data.command(&["node", "prove", "rig1"]),
        &site.data.path("prove.log"),
    );
    site.wait_for_sinfo("rig1 drng rigboot: its proof is due");
    assert_eq!(rounds(), before);
    site.data.write("notes/go", "");
    site.wait_for_sinfo("rig1 idle");
    assert_ne!(rounds(), before);

    site.as_user(hold);
    site.wait_for_sinfo("rig1 mix");
    site.data.build_plugin("newer", "delete = ['/etc/issue']");
    site.data.rigboot(&["plugin", "remove", "computes-wrongly"]);
    let release = site.data.json(&["release", "create"])["number"].to_string();
    site.data.rigboot(&["release", "rollout", &release, "--slower", "100", "--detach"]);
    site.wait_for_sinfo("rig1 drng rigboot: a rollout is about to reboot it");
    assert_eq!(site.node(rig.mac)["release"], 2);
    site.data.write("notes/go", "");
    rig.wait_for(site, |node| node["release"] == 4);
}

#[test]
fn proved_nodes_take_jobs_a_cheat_is_drained_and_no_restart_loses_or_repeats_a_result() {
    let mut site = Site::start(
        "slurm",
        &format!("allow_other_dhcp = true\n{}{QUICK_PROOFS}", cluster::node_entries(4)),
    );
    site.release_slurm_for_stand_ins();
    site.data.shell("mkdir -m 777 notes");
    let slurm = site.start_slurm("slurm-1.log");
    let rigs = [1, 2, 3].map(|number| Rig::switch_on(&site, number, Inventory::default()));
    let [_first, second, _third] =
        [0, 1, 2].map(|place| site.join_slurm(&rigs[place], ["", "", CORRUPT][place]));
    site.data.build_plugin("computes-wrongly", "delete = ['/etc/issue.net']");
    site.data.rigboot(&["release", "create", "--promote"]);
    let broken = Rig::switch_on(&site, 4, with_cards(&[0x2335]));
    let _fourth = site.join_slurm(&broken, "");
    site.data.rigboot(&["release", "rollback"]);
    [
        "rig1 idle",
        "rig2 idle",
        "rig3 idle",
        "rig4 drain rigboot: it has failed: 0000:01:00.0: wrong",
    ]
    .iter()
    .for_each(|line| site.wait_for_sinfo(line));
    assert_eq!(site.as_user("srun -N3 hostname | sort"), "rig1\nrig2\nrig3\n");

    assert_a_cheat_is_caught_drained_and_named(&site, "rig3");
    pardon_in_the_dashboard(&site);
    site.wait_for_sinfo("rig3 idle");

    site.data.write("waiting.toml", WAITING_JOB);
    let mut referee = Process::start(
        &mut site.on_head("rigboot job submit waiting.toml"),
        &site.data.path("referee.log"),
    )
    .unwrap();
    wait_for_job(&site, "2", "6 of 16");
    eventually(PATIENCE, || site.data.path("notes/rig2-waits").exists().then_some(())).unwrap();
    // slurmctld saves its state at most every five seconds, and starts again what it has not saved.
    std::thread::sleep(std::time::Duration::from_secs(8));
    site.kill_head();
    drop(slurm);
    site.data.write("notes/go", "");
    let ran = || std::fs::read_to_string(site.data.path("notes/ran")).unwrap();
    eventually(PATIENCE, || ran().lines().skip(6).any(|line| line.ends_with("rig2")).then_some(()))
        .unwrap();
    // It dies with a result that it could not hand in.
    drop(second);
    site.start_head();
    let _slurm = site.start_slurm("slurm-2.log");
    let _second = site.join_slurm(&rigs[1], "");
    wait_for_job(&site, "2", "waiting: done");
    eventually(PATIENCE, || referee.require_running().err()).unwrap();
    let ran = std::fs::read_to_string(site.data.path("notes/ran")).unwrap();
    for subtask in 0..16 {
        let out = std::fs::read_to_string(
            site.data.path(format!("waiting-results/subtasks/{subtask}/out.txt")),
        );
        assert_eq!(out.unwrap(), format!("{subtask} nobody $(reboot) `x` \"; *"));
        let nodes = Vec::from_iter(
            ran.lines().filter_map(|line| line.strip_prefix(&format!("{subtask} "))),
        );
        assert!(nodes.len() == 1 || (subtask >= 6 && nodes[0] == "rig2"), "{ran}");
    }

    site.wait_for_sinfo("rig2 idle");
    assert_refusals(&site);
    site.data.write("trusted.toml", format!("{WAITING_JOB}[verify.trusted]"));
    site.as_user("rigboot job submit trusted.toml --out trusted");
    assert_eq!(site.data.job_report("trusted")["nodes"]["rig1"]["accepted"], 16);

    let cancel = "rm notes/go; rigboot job submit waiting.toml --out cancelled --detach
        until rigboot job status 5 | grep -q '6 of 16'; do sleep 0.2; done
        rigboot job cancel 5
        while squeue -h | grep -q .; do sleep 0.2; done";
    assert_contains(&site.as_user(cancel), "waiting: cancelled");
    assert!(site.data.path("cancelled/subtasks/5/out.txt").exists());
    assert_jobs_are_not_disturbed(&site, &rigs[0]);
}

#[test]
#[ignore = "slow; make test-full runs it"]
fn guests_join_slurm_by_themselves_and_one_that_corrupts_its_tiles_is_drained() {
    let entry = |n| format!("[[node]]\nmac = '52:54:00:00:00:0{n}'\nname = 'rig{n}'\n");
    let site = Site::start(
        "slurm-guests",
        &format!("{}{}[health]\nstall_seconds = 600", entry(1), entry(2)),
    );
    site.data.rigboot(&["plugin", "build", "slurm"]);
    site.data.rigboot(&[
        "plugin",
        "build",
        project_file("examples/jobs/tools.toml").to_str().unwrap(),
    ]);
    site.data.rigboot(&["release", "create", "--promote"]);
    let _slurm = site.start_slurm("slurm.log");
    let guests = [1, 2].map(|number| {
        site.power_on(&MachineSpec { memory_mb: 2048, ..MachineSpec::new(number, Boot::Bios) })
    });
    guests.iter().for_each(|guest| drop(site.wait_for_stage(guest, "proved")));
    ["rig1 idle", "rig2 idle"].iter().for_each(|line| site.wait_for_sinfo(line));
    assert_eq!(site.as_user("cd /tmp; srun -N2 hostname | sort"), "rig1\nrig2\n");

    site.run_in(&guests[1], CORRUPT);
    assert_a_cheat_is_caught_drained_and_named(&site, "rig2");

    // A reboot leaves Slurm's record of it behind, and clears neither its name nor its charge.
    site.data.rigboot(&["node", "reboot", "rig1", "rig2"]);
    site.wait_for_sinfo("rig1 drain");
    for guest in &guests {
        site.wait_for_node(guest, |node| {
            node["other_boots"][0].is_object() && node["stage"] == "proved"
        });
    }
    site.wait_for_sinfo("rig1 idle");
    site.wait_for_sinfo("rig2 drain rigboot: it returned a wrong result");
    assert_eq!(site.as_user("cd /tmp; srun hostname"), "rig1\n");
}
