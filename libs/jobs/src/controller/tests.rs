//! Tests each policy against a cheat, with real processes. The nodes take the runs in turn. Node
//! `c` cheats, and only `a` is trusted.

mod fairness;
mod machine_learning;
mod retries;
mod wrong_proofs;

use std::fs;
use std::path::Path;
use std::process::Command;

use rigboot_spool::cluster::ClusterMember;
use rigboot_spool::runs::{Assignment, FileName, RunExit};
use serde_json::Value;

use crate::Submission;
use crate::executor::{Executor, LocalExecutor};
use crate::simulation::{SimulatedExecutor, SimulatedRun};
use crate::spec::Spec;

/// Defines `count`, which writes eight numbered lines, or those of its part.
const COUNT: &str = r#"
    if [ "$RIGBOOT_NODE" = c ]; then wrong=x; fi
    rows=$((8 / ${RIGBOOT_PARTS:-1})); first=$((6 * RIGBOOT_SUBTASK + ${RIGBOOT_PART:-0} * rows))
    count() { seq -f "%03g${1:-}" $first $((first + rows - 1)) >out.txt; }
"#;
const WORK: &str = "count $wrong";

struct TestJob(tempfile::TempDir);

fn members(names: &str) -> Vec<ClusterMember> {
    let member = |name: &str| ClusterMember {
        trusted: name == "a",
        gpus: 1,
        reputation: if name == "b" { 0.95 } else { 0.0 },
        ..LocalExecutor::member(name.parse().unwrap())
    };
    names.split(' ').map(member).collect()
}

/// Its runs take time, so a test can act while they are under way.
fn executor(names: &str) -> LocalExecutor {
    LocalExecutor::new(members(names))
}

fn run_script(script: &str, Assignment { task, order, node }: &Assignment) -> SimulatedRun {
    let directory = tempfile::tempdir().unwrap();
    let mut shell = Command::new("sh");
    shell.args(["-c", script]).current_dir(&directory).env("RIGBOOT_NODE", node.as_str());
    let ended = shell.envs(&task.environment).envs(&order.environment).output().unwrap();
    let read = |name: &FileName| {
        Some((name.clone(), fs::read(directory.path().join(name.as_str())).ok()?))
    };
    let failure = (!ended.status.success()).then(|| ended.status.to_string());
    SimulatedRun {
        exit: RunExit {
            failure,
            log: String::from_utf8(ended.stdout).unwrap(),
            ..RunExit::default()
        },
        files: task.outputs.keys().filter_map(read).collect(),
    }
}

impl TestJob {
    fn new(script: &str, tables: &str) -> Self {
        let home = tempfile::tempdir().unwrap();
        let job = format!(
            "name = 'trial'\ncommand = ['sh', 'work.sh']\nsubtasks = 12\ninputs = ['work.sh']\n\
             output = [{{ name = 'out.txt' }}]\n{tables}"
        );
        fs::write(home.path().join("work.sh"), format!("{COUNT}{script}")).unwrap();
        fs::write(home.path().join("job.toml"), job).unwrap();
        Self(home)
    }

    async fn open(&self, executor: &impl Executor) -> anyhow::Result<Submission> {
        let spec = Spec::load(&self.0.path().join("job.toml"))?;
        let out = self.0.path().join("out");
        Submission::open(spec, &out, &Submission::spool_in(&out), executor).await
    }

    fn read(&self, path: impl AsRef<Path>) -> String {
        fs::read_to_string(self.0.path().join(path)).unwrap_or_default()
    }

    fn edit(&self, path: &str, old: &str, new: &str) {
        let text = self.read(path);
        assert!(text.contains(old), "{text}");
        fs::write(self.0.path().join(path), text.replacen(old, new, 1)).unwrap();
    }

    async fn run(&self, names: &str) -> Value {
        let script = self.read("work.sh");
        self.run_on(SimulatedExecutor::new(members(names), |run: &Assignment| {
            run_script(&script, run)
        }))
        .await
    }

    async fn run_on(&self, executor: impl Executor) -> Value {
        self.open(&executor).await.unwrap().run(executor, |_| {}).await.unwrap();
        serde_json::from_str(&self.read("out/report.json")).unwrap()
    }

    fn assert_right(&self, report: &Value) {
        assert_eq!(report["state"], "done", "{report:#}");
        for subtask in 0..12 {
            let lines: String = (0..8).map(|line| format!("{:03}\n", 6 * subtask + line)).collect();
            assert_eq!(self.read(format!("out/subtasks/{subtask}/out.txt")), lines, "{report:#}");
        }
    }
}

fn caught(report: &Value) -> Vec<String> {
    let nodes = report["nodes"].as_object().unwrap().iter();
    nodes
        .filter_map(|(node, tally)| Some(format!("{node}: {}", tally["caught"].as_str()?)))
        .collect()
}

async fn assert_catches(names: &str, script: &str, tables: &str, cause: &str) -> Value {
    let test_job = TestJob::new(script, tables);
    let report = test_job.run(names).await;
    test_job.assert_right(&report);
    let caught = caught(&report);
    assert!(
        matches!(&caught[..], [only] if only.starts_with("c: ") && only.contains(cause)),
        "{report:#}"
    );
    assert_eq!(report["nodes"]["c"]["accepted"], 0);
    report
}

#[tokio::test]
async fn simple_catches_a_missing_file_a_wrong_format_and_a_silent_log() {
    for (script, cause) in [
        ("echo finished; [ $wrong ] || count", "it wrote no out.txt"),
        (r"echo finished; count; [ -z $wrong ] || printf '\377' >out.txt", "it is not UTF-8"),
        ("echo finished; count; [ -z $wrong ] || : >out.txt", "has only 0 bytes"),
        ("count; echo finished$wrong", "its log lacks"),
    ] {
        assert_catches("a b c", script, "verify.simple.log = '^finished$'", cause).await;
    }
}

#[tokio::test]
async fn the_users_verifier_catches_a_cheat() {
    let policy = "verify.command.run = ['sh', '-c', '! grep x out.txt']";
    assert_catches("a b c", WORK, policy, "the verifier rejects it: ").await;
}

#[tokio::test]
async fn spot_checks_catch_a_cheat_wherever_they_run() {
    for (policy, cause) in [
        ("parts = 4", "submitter recomputed part "),
        ("on = 'trusted'", "a recomputed all of it, and out.txt differs"),
        (
            "parts = 2\n[compare]\nby = 'command'\nrun = ['sh', '-c', '! grep x $0/out.txt $1/out.txt']",
            "the comparison rejects",
        ),
    ] {
        assert_catches("a b c", WORK, &format!("[verify.spot]\n{policy}"), cause).await;
    }
}

#[tokio::test]
async fn the_unchecked_results_of_a_cheat_are_redone() {
    let script = "[ $wrong$RIGBOOT_SUBTASK = x11 ] || count $wrong";
    let report = assert_catches("a b c", script, "", "it wrote no out.txt").await;
    assert_eq!(
        report["nodes"]["a"]["accepted"].as_u64().unwrap()
            + report["nodes"]["b"]["accepted"].as_u64().unwrap(),
        12
    );
}

#[tokio::test]
async fn a_good_reputation_spares_a_node_most_checks() {
    let test_job = async |node| {
        let test_job = TestJob::new(WORK, "verify.spot.when = 1.0");
        test_job.run(node).await["nodes"][node]["checked"].as_u64().unwrap()
    };
    assert_eq!(test_job("a").await, 12);
    // Each result is checked with a probability of 0.29, so this fails once in three million runs.
    assert!(test_job("b").await < 12);
}

#[tokio::test]
async fn copies_outvote_a_cheat_with_a_third_node() {
    assert_catches("a b c", WORK, "[verify.redundant]", "outvoted").await;
}

#[tokio::test]
async fn copies_outvote_a_cheat_with_the_submitter() {
    assert_catches("a c", WORK, "[verify.redundant]", "outvoted").await;
}

#[tokio::test]
async fn copies_outvote_a_cheat_where_they_overlap() {
    let report = assert_catches("a b c", WORK, "verify.redundant.overlap = 2", "outvoted").await;
    assert!(
        report["results"]
            .as_object()
            .unwrap()
            .values()
            .all(|result| result["checks"][1].is_string())
    );
}

#[tokio::test]
async fn an_overlap_with_another_nodes_result_spares_a_copy() {
    let test_job = TestJob::new("count", "verify.redundant.overlap = 2");
    assert!(test_job.run("a b").await["results"].to_string().contains("where they overlap"));
}

#[tokio::test]
async fn a_replayed_step_catches_a_cheat_that_skips_the_work() {
    let script = r#"for step in ${RIGBOOT_STEP:-$(seq $RIGBOOT_STEPS)}; do
        { cat state-$((step - 1)) 2>/dev/null; echo $RIGBOOT_SEED $step $wrong; } | cksum >state-$step
    done; count"#;
    let policy = "[verify.sequential]\nsteps = 5\ndump = 'state-{step}'";
    let report = assert_catches("a b c", script, policy, "at step ").await;
    assert!(
        report["results"]["0"]["checks"][1]
            .as_str()
            .unwrap()
            .starts_with("sequential: submitter replayed")
    );
}

#[tokio::test]
async fn work_for_trusted_nodes_never_reaches_a_cheat() {
    for (policy, workers) in [("", &["a"][..]), ("reputation = 0.9", &["a", "b"])] {
        let test_job = TestJob::new(WORK, &format!("[verify.trusted]\n{policy}"));
        let report = test_job.run("c b a").await;
        test_job.assert_right(&report);
        assert!(report["nodes"].as_object().unwrap().keys().eq(workers));
    }
}

#[tokio::test]
async fn a_job_that_needs_a_gpu_is_never_recomputed_on_the_head() {
    let script = "[ $RIGBOOT_NODE != submitter ] && count";
    let test_job = TestJob::new(script, "resources.gpus = 1\n[verify.spot]");
    let report = test_job.run("a b").await;
    test_job.assert_right(&report);
    assert_eq!(report["results"]["0"]["checks"][1], "spot: a recomputed all of it");

    let policy = "resources.gpus = 1\n[verify.redundant]";
    let report = TestJob::new("count $RIGBOOT_NODE", policy).run("a b").await;
    assert_eq!((report["state"].as_str(), report["runs"].as_u64()), (Some("failed"), Some(24)));
}

#[tokio::test]
async fn a_job_is_refused_if_the_fleet_lacks_the_nodes_that_it_needs() {
    for (names, policy, cause) in [
        ("b c", "[verify.trusted]", "needs 1 trusted node, and the fleet has 0"),
        ("a", "[verify.redundant]", "needs 2 nodes, and the fleet has 1"),
        ("b c", "verify.spot.on = 'trusted'", "there is none"),
        ("b c", "resources.gpus = 1\n[verify.spot]", "checks need a trusted node with 1 GPUs"),
    ] {
        let refusal =
            TestJob::new(WORK, policy).open(&executor(names)).await.err().unwrap().to_string();
        assert!(refusal.contains(cause), "{refusal}");
    }
}

#[tokio::test]
async fn a_job_that_is_itself_at_fault_fails_with_its_output_and_blames_no_node() {
    for (script, policy, cause) in [
        ("echo no licence; exit 3", "", "failed everywhere: "),
        ("count", "verify.command.run = ['false']", "the verifier rejects it"),
        ("echo $$ >out.txt", "[verify.redundant]", "no two results agree"),
        ("count $RIGBOOT_PART", "verify.spot.parts = 2", "out.txt differs"),
        ("[ $RIGBOOT_PART ] || count", "verify.spot.parts = 2", "submitter cannot recompute"),
        (
            "count",
            "[merge]\ncommand = ['touch', 'all']\noutputs = ['all']\ncheck = ['false']",
            "the check of the whole",
        ),
    ] {
        let report = TestJob::new(script, policy).run("a b c").await;
        assert!(report["cause"].as_str().unwrap().contains(cause), "{report:#}");
        assert_eq!((report["state"].as_str(), caught(&report)), (Some("failed"), vec![]));
        assert_eq!(report["log"] == "no licence\n", policy.is_empty());
    }
}

#[tokio::test]
async fn a_verifier_that_dies_of_a_result_convicts_nobody() {
    let test_job =
        TestJob::new(WORK, "verify.command.run = ['sh', '-c', '! grep x out.txt || kill -9 $$']");
    let report = test_job.run("a b c").await;
    test_job.assert_right(&report);
    assert!(report["results"].to_string().contains("the verifier gives no verdict"), "{report:#}");
    assert_eq!(caught(&report), [""; 0]);
}

#[tokio::test]
async fn a_verifier_that_errs_at_random_convicts_nobody() {
    let coin = "attempts = 20\nverify.command.run = ['sh', '-c', 'exit $(($(od -An -N1 -tu1 /dev/urandom) % 2))']";
    let test_job = TestJob::new("count", coin);
    // In 24 subtasks, the verifier is right throughout once in ten million runs.
    test_job.edit("job.toml", "subtasks = 12", "subtasks = 24");
    let report = test_job.run("a b d e f g h i").await;
    assert!(report["results"].to_string().contains("the verifier rejects it"), "{report:#}");
    assert_eq!(caught(&report), [""; 0]);
}

#[tokio::test]
async fn a_job_that_is_cancelled_while_paused_still_delivers_what_it_had() {
    let test_job = TestJob::new("[ $RIGBOOT_SUBTASK = 0 ] || sleep 600; count", "");
    let first = executor("a");
    let begun = tokio::sync::Notify::new();
    let submission = test_job.open(&first).await.unwrap();
    let job = submission.job().clone();
    tokio::select! {
        _ = submission.run(first, |progress| if progress.accepted == 1 { begun.notify_one() }) => panic!(),
        () = begun.notified() => job.cancel().unwrap(),
    }
    assert_eq!(test_job.run("a").await["state"], "cancelled");
    assert!(test_job.read("out/subtasks/0/out.txt").starts_with("000"));
}

#[tokio::test]
async fn a_node_that_only_crashes_is_no_cheat() {
    let test_job = TestJob::new("[ -z $wrong ] && count", "");
    let report = test_job.run("a c").await;
    test_job.assert_right(&report);
    assert_eq!(caught(&report), [""; 0]);
}

#[tokio::test]
async fn an_interrupted_job_goes_on_and_runs_nothing_twice_that_had_ended() {
    let script = "[ $RIGBOOT_SUBTASK -lt 6 ] || [ $RIGBOOT_NODE = d ] || sleep 600; count";
    let test_job = TestJob::new(script, "");
    let first = executor("a b");
    let submission = test_job.open(&first).await.unwrap();
    let halfway = tokio::sync::Notify::new();
    assert!(test_job.open(&first).await.err().unwrap().to_string().contains("is running already"));
    tokio::select! {
        _ = submission.run(first, |progress| if progress.accepted == 6 { halfway.notify_one() }) => panic!(),
        () = halfway.notified() => {}
    }
    let report = test_job.run("d").await;
    test_job.assert_right(&report);
    assert_eq!((&report["runs"], &report["nodes"]["d"]["accepted"]), (&12.into(), &6.into()));
    assert!(
        test_job.open(&executor("a")).await.err().unwrap().to_string().contains("is done already")
    );
}
