//! Tests what becomes of a node's results when it fails a proof as `wrong`.

use rigboot_formats::unix_ms;
use rigboot_spool::Spool;
use rigboot_spool::suspects::SuspectPeriod;

use super::*;

impl TestJob {
    fn spool(&self) -> Spool {
        Submission::spool_in(&self.0.path().join("out"))
    }

    /// Does what the head does when these nodes fail a proof, and pass the next one now.
    fn suspect(&self, names: &str, from_ms: u64) {
        let periods = vec![SuspectPeriod { from_ms, until_ms: Some(unix_ms()) }];
        let periods = names.split(' ').map(|name| (name.parse().unwrap(), periods.clone()));
        self.spool().put_suspect_periods(&periods.collect()).unwrap();
    }
}

#[tokio::test]
async fn a_job_under_way_redoes_the_unchecked_results() {
    let test_job = TestJob::new("[ $RIGBOOT_SUBTASK != 11 ] || sleep 600; count", "");
    let executor = executor("a b");
    let submission = test_job.open(&executor).await.unwrap();
    let job = submission.job().clone();
    let status = submission.run(executor, |progress| match (progress.accepted, progress.runs) {
        (11, 11) => test_job.suspect("a b", 0),
        (11, _) => job.cancel().unwrap(),
        _ => {}
    });
    let progress = status.await.unwrap().progress;
    assert_eq!((progress.accepted, progress.runs), (11, 22));
    assert!(progress.warnings.iter().all(|warning| warning.ends_with("were redone")));
    assert!(progress.nodes.values().all(|tally| tally.caught.is_none()));
}

#[tokio::test]
async fn an_ended_job_marks_the_unchecked_results_since_the_last_pass() {
    for (policy, is_marked) in
        [("", true), ("verify.spot.parts = 2", true), ("[verify.spot]", false)]
    {
        let test_job = TestJob::new("count", policy);
        test_job.run("a").await;
        let warnings = || test_job.spool().job(1).unwrap().status().unwrap().progress.warnings;
        test_job.suspect("a", unix_ms() + 1);
        assert_eq!(warnings(), [""; 0]);

        test_job.suspect("a", 0);
        assert_eq!(warnings().concat().contains("are suspect: subtasks 0, 1, 2,"), is_marked);
        assert!(test_job.open(&executor("a")).await.is_err());
        let report: Value = serde_json::from_str(&test_job.read("out/report.json")).unwrap();
        assert_eq!(report["results"]["7"]["suspect"].is_string(), is_marked, "{report:#}");
    }
}
