//! Each policy against a cheat, with real processes. The slot `c` cheats; only `a` is trusted.

use std::fs;
use std::path::Path;

use rigboot_spool::cluster::ClusterMember;
use serde_json::Value;

use crate::Submission;
use crate::executor::{Executor, LocalExecutor};
use crate::spec::Spec;

/// Writes eight numbered lines, or those of its part. So that the cheat gets its share, honest slots
/// wait until it has begun.
const COUNT: &str = r#"
    if [ "$RIGBOOT_NODE" = c ]; then : >"$PARAMETER_HOME/begun"; wrong=x; fi
    until [ -e "$PARAMETER_HOME/begun" ] || [ -n "${PARAMETER_EAGER:-}" ]; do sleep 0.02; done
    rows=$((8 / ${RIGBOOT_PARTS:-1})); first=$((6 * RIGBOOT_SUBTASK + ${RIGBOOT_PART:-0} * rows))
    count() { seq -f "%03g${1:-}" $first $((first + rows - 1)) >out.txt; }
"#;
const WORK: &str = "count $wrong";

struct Trial(tempfile::TempDir);

fn crew(names: &str) -> LocalExecutor {
    let member = |name: &str| ClusterMember {
        trusted: name == "a",
        reputation: if name == "b" { 0.95 } else { 0.0 },
        ..LocalExecutor::member(name.parse().unwrap())
    };
    LocalExecutor::new(names.split(' ').map(member).collect())
}

impl Trial {
    fn new(script: &str, tables: &str) -> Self {
        let home = tempfile::tempdir().unwrap();
        let job = format!(
            "name = 'trial'\ncommand = ['sh', 'work.sh']\nsubtasks = 12\ninputs = ['work.sh']\n\
             output = [{{ name = 'out.txt' }}]\nparameters.home = {:?}\n{tables}",
            home.path()
        );
        fs::write(home.path().join("work.sh"), format!("{COUNT}{script}")).unwrap();
        fs::write(home.path().join("job.toml"), job).unwrap();
        Self(home)
    }

    async fn open(&self, crew: &LocalExecutor) -> anyhow::Result<Submission> {
        let (spec, out) = (Spec::load(&self.0.path().join("job.toml"))?, self.0.path().join("out"));
        Submission::open(spec, &out, &Submission::spool_in(&out), crew.members().unwrap()).await
    }

    fn read(&self, path: impl AsRef<Path>) -> String {
        fs::read_to_string(self.0.path().join(path)).unwrap_or_default()
    }

    async fn run(&self, names: &str) -> Value {
        let crew = crew(names);
        self.open(&crew).await.unwrap().run(crew, |_| {}).await.unwrap();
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
    let trial = Trial::new(script, tables);
    let report = trial.run(names).await;
    trial.assert_right(&report);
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
async fn spot_checks_catch_a_cheat_wherever_they_run_and_its_unchecked_results_are_redone() {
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
    // The cheat is quick, and has done most of the job before its first result is checked.
    let report = assert_catches(
        "a b c",
        "[ $wrong ] || sleep 0.3; count $wrong",
        "verify.spot.when = 'first'",
        "differs",
    )
    .await;
    assert_eq!(
        report["nodes"]["a"]["accepted"].as_u64().unwrap()
            + report["nodes"]["b"]["accepted"].as_u64().unwrap(),
        12
    );
}

#[tokio::test]
async fn a_good_reputation_spares_a_node_most_checks() {
    let trial = async |node| {
        let trial = Trial::new(WORK, "parameters.eager = 1\nverify.spot.when = 1.0");
        trial.run(node).await["nodes"][node]["checked"].as_u64().unwrap()
    };
    assert_eq!(trial("a").await, 12);
    // Each is checked with a probability of 0.29, so all twelve are once in three million runs.
    assert!(trial("b").await < 12);
}

#[tokio::test]
async fn copies_outvote_a_cheat_with_a_third_node_with_the_submitter_or_where_they_overlap() {
    assert_catches("a b c", WORK, "[verify.redundant]", "outvoted").await;
    assert_catches("a c", WORK, "[verify.redundant]", "outvoted").await;
    let report = assert_catches("a b c", WORK, "verify.redundant.overlap = 2", "outvoted").await;
    assert!(
        report["results"]
            .as_object()
            .unwrap()
            .values()
            .all(|result| result["checks"][1].is_string())
    );
    // These nodes take turns, so every seam counts.
    let trial =
        Trial::new("sleep 0.2; count", "parameters.eager = 1\nverify.redundant.overlap = 2");
    assert!(trial.run("a b").await["results"].to_string().contains("where they overlap"));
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
async fn work_for_trusted_nodes_never_reaches_a_cheat_and_needs_such_a_node() {
    for (policy, workers) in [("", &["a"][..]), ("reputation = 0.9", &["a", "b"])] {
        let trial = Trial::new(
            "sleep 0.1; count $wrong",
            &format!("parameters.eager = 1\n[verify.trusted]\n{policy}"),
        );
        let report = trial.run("c b a").await;
        trial.assert_right(&report);
        assert!(report["nodes"].as_object().unwrap().keys().eq(workers));
    }
    for (names, policy, cause) in [
        ("b c", "[verify.trusted]", "needs 1 trusted node, and the fleet has 0"),
        ("a", "[verify.redundant]", "needs 2 nodes, and the fleet has 1"),
        ("b c", "verify.spot.on = 'trusted'", "there is none"),
    ] {
        let refusal = Trial::new(WORK, policy).open(&crew(names)).await.err().unwrap().to_string();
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
        let report =
            Trial::new(script, &format!("parameters.eager = 1\n{policy}")).run("a b c").await;
        assert!(report["cause"].as_str().unwrap().contains(cause), "{report:#}");
        assert_eq!((report["state"].as_str(), caught(&report)), (Some("failed"), vec![]));
        assert_eq!(report["log"] == "no licence\n", policy.is_empty());
    }
}

#[tokio::test]
async fn a_verifier_that_errs_once_or_dies_of_a_result_convicts_nobody() {
    for (script, check) in
        [("count", "! mkdir $PARAMETER_HOME/erred"), (WORK, "! grep x out.txt || kill -9 $$")]
    {
        let trial = Trial::new(script, &format!("verify.command.run = ['sh', '-c', '{check}']"));
        let report = trial.run("a b c").await;
        trial.assert_right(&report);
        assert!(report["results"].to_string().contains("the verifier "), "{report:#}");
        assert_eq!(caught(&report), [""; 0]);
    }
}

#[tokio::test]
async fn a_job_that_is_cancelled_while_paused_still_delivers_what_it_had() {
    let trial = Trial::new("[ $RIGBOOT_SUBTASK = 0 ] || sleep 600; count", "parameters.eager = 1");
    let (first, begun) = (crew("a"), tokio::sync::Notify::new());
    let submission = trial.open(&first).await.unwrap();
    let job = submission.job.clone();
    tokio::select! {
        _ = submission.run(first, |progress| if progress.accepted == 1 { begun.notify_one() }) => panic!(),
        () = begun.notified() => job.cancel().unwrap(),
    }
    assert_eq!(trial.run("a").await["state"], "cancelled");
    assert!(trial.read("out/subtasks/0/out.txt").starts_with("000"));
}

#[tokio::test]
async fn a_node_that_only_crashes_is_no_cheat() {
    let trial = Trial::new("[ -z $wrong ] && count", "");
    let report = trial.run("a c").await;
    trial.assert_right(&report);
    assert_eq!(caught(&report), [""; 0]);
}

#[tokio::test]
async fn an_interrupted_job_goes_on_and_runs_nothing_twice_that_had_ended() {
    let script = r#"[ $RIGBOOT_SUBTASK -lt 6 ] || [ -e "$PARAMETER_HOME/go" ] || sleep 600
        echo $RIGBOOT_SUBTASK >>"$PARAMETER_HOME/ran"; count"#;
    let (trial, first) = (Trial::new(script, "parameters.eager = 1"), crew("a b"));
    let (submission, halfway) = (trial.open(&first).await.unwrap(), tokio::sync::Notify::new());
    assert!(trial.open(&first).await.err().unwrap().to_string().contains("is running already"));
    tokio::select! {
        _ = submission.run(first, |progress| if progress.accepted == 6 { halfway.notify_one() }) => panic!(),
        () = halfway.notified() => {}
    }
    fs::write(trial.0.path().join("go"), "").unwrap();
    trial.assert_right(&trial.run("a b").await);
    assert_eq!(trial.read("ran").lines().count(), 12);
    assert!(trial.open(&crew("a")).await.err().unwrap().to_string().contains("is done already"));
}
