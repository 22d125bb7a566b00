//! Subtasks of several nodes, live logs and folders, under real Slurm. The test in `user_jobs`
//! calls these checks, with the user ml1 and the idle nodes rig1 and rig2.

use rigboot_formats::volume::{Description, Owner};
use rigboot_lab::Process;
use rigboot_tests::{Site, assert_contains, wait_for_text, wait_until};

use crate::user_jobs::{by, detach};

/// Rank 0 listens where the variables say, and writes down what rank 1 tells it.
const MEETING_JOB: &str = r#"
name = 'meeting'
subtasks = 2
resources.nodes = 2
output = [{ name = 'heard' }, { name = 'shard-*' }]
command = ['python3', '-c', '''
import os, socket, time
rank, master = os.environ["PET_NODE_RANK"], (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
print(rank, "of", os.environ["PET_NNODES"], "is", socket.gethostname())
open("shard-" + rank, "w").write(rank)
if rank == "0":
    open("heard", "wb").write(socket.create_server(("", master[1])).accept()[0].makefile("rb").read())
else:
    while (peer := socket.socket()).connect_ex(master):
        time.sleep(0.1)
    peer.sendall(f"{socket.gethostname()} calls {master[0]}".encode())
''']
"#;

const JOB_IN_AN_IMAGE: &str = r#"
    name = 'boxed'
    image = 'box'
    volumes = ['private']
    subtasks = 1
    resources.nodes = 2
    output = [{ name = 'out' }]
    command = ['sh', '-ec', '''
        echo $(id -un) $EDITION $PET_NNODES $PET_NPROC_PER_NODE $(cat /volumes/private/*) >out
        [ -z "$RIGBOOT_JOB_KEY" ]; cp out ~/from-rank-$PET_NODE_RANK''']
    merge = { command = ['sh', '-c', 'id -u >who && ls /volumes/private'], outputs = ['who'] }
"#;

/// In the first run rig2's command fails, and in the second it waits to be switched off.
const FRAGILE_JOB: &str = r#"
    name = 'fragile'
    subtasks = 1
    resources.nodes = 2
    output = [{ name = 'out' }]
    command = ['sh', '-ec', '''
        echo run >>~/runs-$RIGBOOT_NODE; run=$(wc -l <~/runs-$RIGBOOT_NODE); echo "run $run"
        until [ -e ~/runs-rig1 ]; do sleep 0.1; done
        [ $run$RIGBOOT_NODE != 1rig2 ]; [ $run -gt 2 ] || sleep 6000; echo x >out''']
"#;

const TALKING_JOB: &str = r#"
    name = 'talking'
    subtasks = 1
    output = [{ name = 'out' }]
    command = ['sh', '-ec', '''
        printf 'before \033]0;title\007\n'; until [ -e ~/away ]; do sleep 0.1; done
        seq 100000; touch ~/printed; until [ -e ~/back ]; do sleep 0.1; done; printf after; echo x >out''']
"#;

fn finish(site: &Site, number: &str) {
    site.as_user(&by("ml1", &format!("rigboot job status {number} --follow")));
}

fn logs(site: &Site, arguments: &str) -> String {
    site.as_user(&by("ml1", &format!("rigboot job logs {arguments}")))
}

fn in_home(site: &Site, script: &str) -> String {
    site.data.shell(&format!("cd homes/ml1; {script}"))
}

pub fn assert_nodes_meet(site: &Site) {
    let number = detach(site, "ml1", "meeting", MEETING_JOB);
    finish(site, &number);
    let ranks = &site.data.job_report("homes/ml1/meeting")["results"]["1"]["ranks"];
    let [first, second] = [0, 1].map(|rank| ranks[rank].as_str().unwrap());
    assert_ne!(first, second);
    assert_eq!(
        in_home(site, "cd meeting/subtasks; cat 1.log 1.rank-1.log 1/shard-0 1/shard-1 1/heard"),
        format!("0 of 2 is {first}\n1 of 2 is {second}\n01{second} calls {first}")
    );
    assert_eq!(
        logs(site, &format!("{number} --subtask 1")),
        format!("[0 {first}] 0 of 2 is {first}\n[1 {second}] 1 of 2 is {second}\n")
    );
    assert_eq!(
        logs(site, &format!("{number} --subtask 1 --rank 1")),
        format!("1 of 2 is {second}\n")
    );
}

pub fn assert_nodes_share_an_image(site: &Site) {
    site.data.publish_image("box", "first", "/", "13.0");
    let uid = in_home(site, "stat -c %u .").trim().parse().unwrap();
    let owner = Some(Owner { name: "ml1".into(), uid });
    let description = Description { owner, owner_only: true, ..Description::default() };
    let script = format!("echo 0.5 >weights; chown -R {uid} .; chmod 700 .");
    site.data.publish_volume("private", description, &script);
    site.data.write("homes/ml2/boxed.toml", JOB_IN_AN_IMAGE);
    let refusal = site.failure_as_user(&by("ml2", "rigboot job submit boxed.toml"));
    assert_contains(&refusal, "volume private is private to ml1");
    finish(site, &detach(site, "ml1", "boxed", JOB_IN_AN_IMAGE));
    assert_eq!(in_home(site, "cat from-rank-0 from-rank-1"), "ml1 first 2 1 0.5\n".repeat(2));
    assert_eq!(in_home(site, "cat boxed/who"), format!("{uid}\n"));
}

pub fn assert_folders_travel(site: &Site) {
    let job = "name = 'many'\nsubtasks = 1\ninputs = ['many-in']\noutput = [{ name = 'copy/' }]
        command = ['mv', 'many-in', 'copy']";
    site.as_user(&by("ml1", "mkdir many-in; seq 1200 | split -l 1 -a 3 - 'many-in/part #'"));
    finish(site, &detach(site, "ml1", "many", job));
    in_home(site, "diff -r many-in many/subtasks/0/copy");
}

/// `power_cycle` ends all processes of rig2, and has it join Slurm again.
pub fn assert_a_failed_node_restarts_all(site: &Site, power_cycle: impl FnOnce()) {
    let number = detach(site, "ml1", "fragile", FRAGILE_JOB);
    wait_until("both nodes have begun the second run", || {
        logs(site, &number).matches("run 2").count() == 2
    });
    power_cycle();
    finish(site, &number);
    assert_eq!(
        in_home(site, "cat fragile/subtasks/0.log fragile/subtasks/0.rank-1.log"),
        "run 3\nrun 3\n"
    );
    let report = site.data.job_report("homes/ml1/fragile");
    assert_contains(report["results"]["0"]["rejected"][0].as_str().unwrap(), "rig2: sh failed");
}

pub fn assert_a_log_outlasts_the_head(site: &mut Site, slurm: &mut Option<Process>) {
    let number = detach(site, "ml1", "talking", TALKING_JOB);
    let follow = by("ml1", &format!("rigboot job logs {number} --follow >followed; touch ended"));
    let _follower =
        Process::start(&mut site.on_head(&follow), &site.data.path("follow.log")).unwrap();
    let followed = site.data.path("homes/ml1/followed");
    let followed = || std::fs::read_to_string(&followed).unwrap_or_default();
    wait_for_text("before", followed);
    // After a crash, slurmctld starts again whatever it had not saved as running.
    site.as_user(
        r#"scontrol update JobId="$(squeue -h -t running -o %i | sed -n 1p)" AdminComment=saved-up-to-here
        until grep -qs saved-up-to-here slurm/state/job_state; do sleep 0.2; done"#,
    );
    site.kill_head();
    *slurm = None;
    in_home(site, "touch away");
    wait_until("the subtask has printed more", || site.data.path("homes/ml1/printed").exists());
    site.start_head();
    *slurm = Some(site.start_slurm("slurm-2.log"));
    wait_for_text("\n100000\n", followed);
    in_home(site, "touch back");
    wait_until("the follower has ended", || site.data.path("homes/ml1/ended").exists());
    let numbers: String = (1..=100_000).map(|number| format!("{number}\n")).collect();
    assert!(followed() == format!("before \\u{{1b}}]0;title\\u{{7}}\n{numbers}after\n"));
    assert!(
        in_home(site, "cat talking/subtasks/0.log")
            == format!("before \x1b]0;title\x07\n{numbers}after")
    );
}
