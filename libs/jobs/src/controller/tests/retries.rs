//! Tests what becomes of a job in which a subtask or the merge fails.

use std::time::Duration;

use backon::{BlockingRetryable, ConstantBuilder};

use super::*;

const FAILS_3_EXCEPT_ON_D: &str =
    "[ $RIGBOOT_SUBTASK != 3 ] || [ $RIGBOOT_NODE = d ] || { echo no licence; exit 3; }; count";
const MERGE: &str = "[merge]\ncommand = ['sh', 'merge.sh']\noutputs = ['all']";

impl TestJob {
    async fn refusal(&self) -> String {
        format!("{:#}", self.open(&executor("a b")).await.err().unwrap())
    }
}

#[tokio::test]
async fn the_others_outlive_a_failed_subtask_and_a_retry_runs_only_that_one() {
    let test_job = TestJob::new(FAILS_3_EXCEPT_ON_D, "");
    for runs in [13, 15] {
        let report = test_job.run("a b").await;
        assert_eq!(report["state"], "failed");
        assert_eq!((&report["accepted"], &report["runs"]), (&11.into(), &runs.into()));
        assert_eq!(report["failures"]["3"]["log"], "no licence\n");
        assert!(test_job.read("out/subtasks/11/out.txt").starts_with("066"));
    }
    let report = test_job.run("d").await;
    test_job.assert_right(&report);
    assert_eq!((&report["runs"], &report["nodes"]["d"]["accepted"]), (&16.into(), &1.into()));
    assert!(report["failures"]["3"].is_null() && report["log"].is_null(), "{report:#}");
}

#[tokio::test]
async fn no_subtask_waits_for_the_overlap_of_a_neighbour_that_has_failed() {
    let policy = "verify.redundant.overlap = 2";
    assert_eq!(TestJob::new(FAILS_3_EXCEPT_ON_D, policy).run("a b").await["accepted"], 11);
}

#[tokio::test]
async fn a_fixed_merge_runs_no_subtask_again() {
    let test_job = TestJob::new("count", MERGE);
    fs::write(test_job.0.path().join("merge.sh"), "dog subtasks/*/out.txt >all").unwrap();
    test_job.edit("job.toml", "inputs = [", "inputs = ['merge.sh', ");
    assert!(test_job.run("a b").await["cause"].as_str().unwrap().starts_with("the merge: "));
    test_job.edit("merge.sh", "dog", "cat");
    test_job.edit(
        "job.toml",
        "outputs = ['all']",
        "outputs = ['all']\ncheck = ['test', '-s', 'all']",
    );
    let report = test_job.run("a b").await;
    test_job.assert_right(&report);
    assert_eq!((test_job.read("out/all").lines().count(), &report["runs"]), (96, &12.into()));
}

#[tokio::test]
async fn results_of_two_versions_of_a_program_are_mixed_only_on_request() {
    let test_job = TestJob::new(FAILS_3_EXCEPT_ON_D, "");
    test_job.run("a b").await;
    test_job.edit("work.sh", "exit 3", ":");
    assert!(test_job.refusal().await.starts_with("work.sh has changed since 11 results"));
    test_job.edit("job.toml", "subtasks = 12", "keep_results = true\nsubtasks = 10");
    assert!(test_job.refusal().await.starts_with("`subtasks`, "));
    test_job.edit("job.toml", "subtasks = 10", "subtasks = 12");
    let report = test_job.run("a b").await;
    test_job.assert_right(&report);
    assert_eq!(report["runs"], 14);
}

#[tokio::test]
async fn a_large_job_is_stopped_early_only_if_it_fails_all_over() {
    let test_job = TestJob::new("[ $RIGBOOT_SUBTASK -ge 9999 ] && count", "");
    test_job.edit("job.toml", "subtasks = 12", "subtasks = 2000");
    let report = test_job.run_on(executor("a")).await;
    assert!(report["cause"].as_str().unwrap().contains("none succeeded"), "{report:#}");
    assert!(report["runs"].as_u64().unwrap() < 2000, "{report:#}");

    // With no result to keep, anything may change.
    test_job.edit("work.sh", "9999", "60");
    test_job.edit("job.toml", "subtasks = 2000", "subtasks = 70");
    let report = test_job.run("a").await;
    assert_eq!((&report["accepted"], &report["subtasks"]), (&10.into(), &70.into()));
    assert!(report["cause"].as_str().unwrap().starts_with("60 subtasks failed (0, 1, "));
    assert_eq!(report["failures"].as_object().unwrap().len(), 60);
}

#[tokio::test]
async fn second_attempts_do_not_wait_behind_a_queue_in_which_everything_fails() {
    // If the trouble passes, all 218 subtasks that have waited are done.
    for (does_recover, accepted, most_runs) in [(false, 0..=0, 200), (true, 218..=250, 400)] {
        let test_job = TestJob::new("", "attempts = 2");
        test_job.edit("job.toml", "subtasks = 12", "subtasks = 250");
        test_job.edit("job.toml", "out.txt", "out.npy");
        let mut runs = 0;
        let mut executor = SimulatedExecutor::new(members("a b"), |run: &Assignment| {
            runs += 1;
            if does_recover && runs > 32 {
                return SimulatedRun::of_values(run, &[1.0]);
            }
            let exit = RunExit { failure: Some("no licence".into()), ..RunExit::default() };
            SimulatedRun { exit, ..SimulatedRun::default() }
        });
        executor.runs_per_round = 16;
        let report = test_job.run_on(executor).await;
        assert!(accepted.contains(&report["accepted"].as_u64().unwrap()), "{report:#}");
        assert!(report["runs"].as_u64().unwrap() < most_runs, "{}", report["runs"]);
    }
}

#[tokio::test]
async fn cancelling_a_failed_job_frees_its_files_and_ends_it_for_good() {
    let test_job = TestJob::new(FAILS_3_EXCEPT_ON_D, "");
    test_job.run("a").await;
    let job = Submission::spool_in(&test_job.0.path().join("out")).job(1).unwrap();
    // A program that another test is starting shares the controller's lock until it runs.
    let patience = ConstantBuilder::new().with_delay(Duration::from_millis(100)).with_max_times(50);
    (|| job.cancel()).retry(patience).call().unwrap();
    assert!(!job.path("files").exists());
    assert!(
        test_job.refusal().await.contains("job 1 has failed, and its files are no longer kept")
    );
}

#[tokio::test]
async fn a_file_that_the_work_may_use_is_not_taken_for_the_merges_own() {
    let test_job = TestJob::new("# This could call merge.sh.\ncount", MERGE);
    fs::write(test_job.0.path().join("merge.sh"), "false").unwrap();
    test_job.edit("job.toml", "inputs = [", "inputs = ['merge.sh', ");
    assert_eq!(test_job.run("a").await["state"], "failed");
    test_job.edit("merge.sh", "false", "touch all");
    assert!(test_job.refusal().await.starts_with("merge.sh has changed since 12 results"));
}

#[tokio::test]
async fn a_job_that_is_paused_by_a_mistyped_verifier_can_be_corrected() {
    let test_job = TestJob::new("count", "verify.command.run = ['ture']");
    let first = executor("a");
    let pause = test_job.open(&first).await.unwrap().run(first, |_| {}).await.unwrap_err();
    assert!(pause.to_string().contains("cannot run ture"), "{pause}");
    test_job.edit("job.toml", "ture", "true");
    test_job.assert_right(&test_job.run("a").await);
}
