//! Listed users' jobs, through the job service's socket and real Slurm on two simulated nodes.

use rigboot_formats::wire::Inventory;
use rigboot_lab::Process;
use rigboot_tests::agent::{QUICK_PROOFS, Rig};
use rigboot_tests::{Checks, Site, assert_contains, cluster, program, wait_for_text, wait_until};

use crate::ml_jobs;

const LASTING_USERS: &str = "[[user]]\nname = 'ml1'\ngroups = ['vision']\n[[user]]\nname = 'ml2'\n\
    [[user]]\nname = 'ml3'\nadmin = true\n";

/// A simulated node has no resolver and no units, so this stands in for both.
const NODE_SETUP: &str = r#"
    cat /data/hosts >>/etc/hosts
    install -D -m 600 "$HOSTNAME/credentials.json" /run/rigboot/credentials.json
    touch /usr/bin/rigboot-run
    /data/rigboot-volumes &
    until [ -S /run/rigboot-volumes/socket ]; do sleep 0.1; done
"#;

const OWN_JOB: &str = r#"
    name = 'own'
    command = ['sh', '-c', 'id -un >out; cat data >>out; echo kept >~/checkpoint; echo private words']
    inputs = ['data']
    subtasks = 1
    output = [{ name = 'out' }]
    merge = { command = ['sh', '-c', 'id -u >who; [ ! -e /home/ml1 ]'], outputs = ['who'] }
"#;

/// It waits for `~/go`, and fails unless there is `~/mended` too.
const WAITING_JOB: &str = r#"
    name = 'waiting'
    command = ['sh', '-c', '''
        echo private words; until [ -e ~/go ]; do sleep 0.1; done
        [ -e ~/mended ] && echo x >out''']
    subtasks = 1
    attempts = 1
    output = [{ name = 'out' }]
"#;

/// The verifier accepts only what rig1 returns, so the job catches rig2.
const ACCUSING_JOB: &str = r#"
    name = 'accusing'
    command = ['sh', '-c', '''
        touch ~/on-$RIGBOOT_NODE; until [ -e ~/on-rig2 ]; do sleep 0.1; done
        echo $RIGBOOT_NODE >out''']
    subtasks = 2
    output = [{ name = 'out' }]
    verify.command.run = ['sh', '-c', 'echo private words; grep -q rig1 out']
"#;

/// Returns a line of a script that runs `script` as a listed user, in that user's home.
pub fn by(user: &str, script: &str) -> String {
    format!("as_listed {user} bash -ec '{}'", script.replace('\'', r"'\''"))
}

/// Submits a job from the user's home without waiting for it, and returns its number.
pub fn detach(site: &Site, user: &str, name: &str, job: &str) -> String {
    site.data.write(&format!("homes/{user}/{name}.toml"), job);
    let submit = format!("rigboot job submit {name}.toml --out {name} --detach --json");
    let status: serde_json::Value =
        serde_json::from_str(&site.as_user(&by(user, &submit))).unwrap();
    status["number"].to_string()
}

fn assert_a_job_runs_as_its_owner(site: &Site) {
    site.data.write("homes/ml1/own.toml", OWN_JOB);
    let said = site.as_user(&by("ml1", "echo input >data; rigboot job submit own.toml"));
    assert_contains(&said, "owner ml1");
    let look = "cat checkpoint; cd own-results; id -u | cmp - who; cat subtasks/0/out
        find . ! -user ml1; rigboot job logs 1";
    assert_eq!(site.as_user(&by("ml1", look)), "kept\nml1\ninput\nprivate words\n");
    assert_eq!(site.data.job_report("homes/ml1/own-results")["owner"], "ml1");
    assert_contains(&site.as_user(&by("ml2", "rigboot job nodes")), "rig2");
    assert_contains(&site.failure_as_user("as_ml rigboot job status"), "has no [[user]] entry");
}

fn assert_files_are_used_with_the_owners_rights_alone(site: &Site) {
    site.data.shell("mkdir -m 775 roots; echo secret >roots/secret; chmod 640 roots/secret");
    let linked = "mkdir linked; cp own.toml linked; ln -s /data/roots/secret linked/data
        rigboot job submit linked/own.toml --out unread";
    assert_contains(&site.failure_as_user(&by("ml1", linked)), "Permission denied");
    // Root's group may write to the first folder, and one of the owner's groups to the second.
    site.as_user("install -d -m 770 -g vision visions");
    for (name, target) in [("denied", "roots"), ("allowed", "visions")] {
        site.as_user(&by("ml1", "rm -f go; touch mended"));
        let number = detach(site, "ml1", name, WAITING_JOB);
        let script = format!(
            "ln -s /data/{target} {name}/subtasks; touch go; rigboot job status {number} --follow"
        );
        let said = site.as_user(&by("ml1", &script));
        assert_eq!(said.contains("its results wait on the head"), name == "denied", "{said}");
        assert_eq!(site.data.path(format!("{target}/0/out")).exists(), name == "allowed");
    }
    let fetch = "rm denied/subtasks; rigboot job submit denied.toml --out denied >/dev/null; cat denied/subtasks/0/out";
    assert_eq!(site.as_user(&by("ml1", fetch)), "x\n");
}

/// Returns the command lines of the processes on a simulated node.
fn processes_on(site: &Site, node: &str) -> String {
    site.as_user(&by("ml2", &format!("srun -w {node} --mem=50 ps -eww -o args")))
}

fn assert_others_see_no_output_and_change_nothing(site: &Site) {
    site.as_user(&by("ml1", "rm -f go mended"));
    let number = detach(site, "ml1", "private", WAITING_JOB);
    wait_for_text("private words", || {
        site.as_user(&by("ml1", &format!("rigboot job logs {number}")))
    });
    let queued = site.as_user(&format!("squeue -h -n rigboot-{number} -o '%u %N'"));
    let node = queued.trim().strip_prefix("ml1 ").unwrap();
    for command in ["logs", "cancel"] {
        let refusal = site.failure_as_user(&by("ml2", &format!("rigboot job {command} {number}")));
        assert_contains(&refusal, "is not yours");
    }
    let spool = rigboot_spool::Spool::in_data_dir(&site.data.0);
    let key = spool.job(number.parse().unwrap()).unwrap().manifest().unwrap().key.to_string();
    let listing =
        site.as_user(&by("ml2", &format!("scontrol -dd show job; ! ls /data/jobs/{number}")));
    assert!(listing.contains("UserId=ml1") && !listing.contains(&key), "{listing}");
    let processes = processes_on(site, node);
    assert!(
        processes.contains(&format!("rigboot-job run {number}")) && !processes.contains(&key),
        "{processes}"
    );
    site.as_user(
        "cp -r /home/ml1/private /home/ml1/private.toml /home/ml2; chown -R ml2 /home/ml2",
    );
    let taking_over = by("ml2", "rigboot job submit private.toml --out private");
    assert_contains(&site.failure_as_user(&taking_over), "is another user's");

    let failure = site
        .failure_as_user(&by("ml1", &format!("touch go; rigboot job status {number} --follow")));
    assert_contains(&failure, "| private words");
    let look = format!(
        r#"rigboot job status {number} --json; rigboot job status --json; python3 -c '
import socket
for path in "jobs", "jobs/{number}":
    api = socket.socket(socket.AF_UNIX); api.connect("/data/services/api.sock")
    api.sendall(f"GET /api/v1/{{path}} HTTP/1.0\r\n\r\n".encode()); print(api.makefile().read())'"#
    );
    for (user, count) in [("ml1", 4), ("ml2", 0), ("ml3", 4)] {
        let said = site.as_user(&by(user, &look));
        assert_eq!(said.matches("private words").count(), count, "{said}");
        assert_eq!(said.matches("200 OK").count(), 2, "{said}");
    }
    let retry = by("ml1", "touch mended; rigboot job submit private.toml --out private");
    assert_contains(&site.as_user(&retry), "waiting: done");

    site.as_user(&by("ml1", "rm go"));
    for user in ["ml1", "ml3"] {
        let number = detach(site, "ml1", &format!("by-{user}"), WAITING_JOB);
        let said = site.as_user(&by(user, &format!("rigboot job cancel {number}")));
        assert_contains(&said, "waiting: cancelled");
        wait_for_audit(site, user, &format!("job cancel {number}"));
    }
    wait_for_audit(site, "ml1", &format!("job submit {number}"));
    wait_for_audit(site, "ml2", &format!("job cancel {number}"));
}

fn wait_for_audit(site: &Site, user: &str, request: &str) {
    wait_for_text(request, || {
        let log = site.data.rigboot(&["audit"]);
        log.lines().filter(|line| line.contains(&format!("user {user}"))).collect()
    });
}

fn assert_sbatch_output_goes_to_its_user_alone(site: &Site) {
    let job = site.as_user(&by("ml1", "sbatch --parsable -o /nowhere/said.out --wrap 'echo said'"));
    let save = format!("rigboot job output --follow {}", job.trim());
    assert_contains(&site.failure_as_user(&by("ml2", &save)), "holds no output");
    assert_eq!(site.as_user(&by("ml1", &format!("{save}; cat said.out"))), "said.out\nsaid\n");
}

fn assert_only_an_admins_verdicts_count(site: &Site) {
    let cpus = site.as_user("sinfo -hN -n rig1 -o %c");
    let job = format!("{ACCUSING_JOB}resources.cpus = {cpus}");
    let [_, admins] = ["ml1", "ml3"].map(|user| {
        let number = detach(site, user, "accusing", &job);
        let said = site.as_user(&by(user, &format!("rigboot job status {number} --follow")));
        assert_contains(&said, "CAUGHT rig2");
        assert!(
            !site.as_user(&by("ml2", &format!("rigboot job status {number}"))).contains("private")
        );
        number
    });
    // The second job could not have run on a rig2 that the first had drained.
    site.wait_for_sinfo(&format!("rig2 drain rigboot: it returned a wrong result: job {admins},"));
    // Every user reads why a node is drained.
    assert!(!site.as_user(&by("ml2", "rigboot job nodes; sinfo -R -o %E")).contains("private"));
}

fn settings() -> String {
    format!("allow_other_dhcp = true\n{}{QUICK_PROOFS}\n{LASTING_USERS}", cluster::node_entries(2))
}

/// A head with Slurm, the users ml1 to ml4, and two idle nodes.
struct Team {
    nodes: [Option<Process>; 2],
    rigs: [Rig; 2],
    slurm: Option<Process>,
    site: Site,
}

impl Team {
    fn start(name: &str) -> Self {
        let site = Site::start_with_filler(name, &(settings() + "[[user]]\nname = 'ml4'\n"));
        site.release_empty_slurm_plugin();
        let slurm = Some(site.start_slurm("slurm-1.log"));
        let rigs = [1, 2].map(|number| Rig::switch_on(&site, number, Inventory::default()));
        let host = |rig: &Rig| {
            let node = rig.wait_for(&site, |node| node["address"].is_string());
            format!("{} {}\n", node["address"].as_str().unwrap(), node["name"].as_str().unwrap())
        };
        site.data.write("hosts", rigs.each_ref().map(host).concat());
        std::fs::copy(program("rigboot-volumes"), site.data.path("rigboot-volumes")).unwrap();
        let nodes = rigs.each_ref().map(|rig| Some(site.join_slurm(rig, NODE_SETUP)));
        for line in ["rig1 idle", "rig2 idle"] {
            site.wait_for_sinfo(line);
        }
        wait_until("the job service knows both nodes", || {
            site.data.rigboot(&["job", "nodes"]).matches("idle").count() == 2
        });
        Self { nodes, rigs, slurm, site }
    }
}

#[test]
#[ignore = "slow; make test-full runs it"]
fn a_folder_of_100000_inputs_reaches_a_node() {
    let Team { site, .. } = &Team::start("many-inputs");
    let job = "name = 'many'\nsubtasks = 1\ninputs = ['data']\noutput = [{ name = 'sum' }]
        command = ['sh', '-c', 'find data -type f | sort | xargs cat | cksum >sum']";
    site.data.write("homes/ml1/many.toml", job);
    let script = "mkdir data; head -c 100000K /dev/urandom | tee >(cksum >sum) | split -b 1K -a 5 -d - data/
        sync -f .; { time rigboot job submit many.toml --detach; time rigboot job status 1 --follow; } 2>times
        cmp sum many-results/subtasks/0/sum";
    site.as_user(&by("ml1", script));
}

#[test]
fn listed_users_own_their_jobs_which_may_span_nodes() {
    let Team { site, slurm, rigs, nodes: [_, second] } = &mut Team::start("user-jobs");
    let mut checks = Checks::default();
    checks.run("a job runs as its owner, with the owner's home", || {
        assert_a_job_runs_as_its_owner(site)
    });
    checks.run("files are read and written with the owner's rights alone", || {
        assert_files_are_used_with_the_owners_rights_alone(site)
    });
    checks.run("other users see no output and change nothing", || {
        assert_others_see_no_output_and_change_nothing(site)
    });
    checks.run("held output of sbatch goes to its user alone", || {
        assert_sbatch_output_goes_to_its_user_alone(site)
    });
    checks.run("the nodes of a subtask find each other", || ml_jobs::assert_nodes_meet(site));
    checks
        .run("they run in an image, with the home", || ml_jobs::assert_nodes_share_an_image(site));
    checks.run("folders go to a node and come back", || ml_jobs::assert_folders_travel(site));
    checks.run("a subtask runs again when one of its nodes fails or dies", || {
        ml_jobs::assert_a_failed_node_restarts_all(site, || {
            drop(second.take());
            *second = Some(site.join_slurm(&rigs[1], NODE_SETUP));
        })
    });
    checks.run("a log is followed through a restart of the head", || {
        ml_jobs::assert_a_log_outlasts_the_head(site, slurm)
    });
    checks.run("a removed user's jobs are cancelled", || {
        let number = detach(site, "ml4", "orphan", WAITING_JOB);
        site.configure(&settings());
        wait_for_text("waiting: cancelled", || site.data.rigboot(&["job", "status", &number]));
    });
    checks.run("only an admin's verdicts drain a node", || {
        assert_only_an_admins_verdicts_count(site)
    });
}
