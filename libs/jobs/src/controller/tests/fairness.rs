//! Tests that chance and rounding blame no node, and that cheats are still caught beside them.

use std::collections::hash_map::DefaultHasher;
use std::hash::{Hash, Hasher};

use super::*;

const CALIBRATED: &str =
    "verify.spot.on = 'trusted'\ncompare = { by = 'tolerance', calibrate = true }";

/// Returns numbers of a roughly normal distribution, which the key decides.
fn noise(key: impl Hash, count: usize) -> Vec<f64> {
    let uniform = |place: (usize, u8)| {
        let mut hasher = DefaultHasher::new();
        (&key, place).hash(&mut hasher);
        hasher.finish() as f64 / u64::MAX as f64 - 0.5
    };
    Vec::from_iter((0..count).map(|place| (0..4).map(|term| uniform((place, term))).sum()))
}

/// Returns new noise for each run, as a program does that ignores its seed.
fn noise_of(run: &Assignment, count: usize) -> Vec<f64> {
    noise((run.order.subtask, run.order.serial), count)
}

fn is_on(run: &Assignment, node: &str) -> bool {
    run.node.as_str() == node
}

/// Runs a job with the output `out.npy` on the nodes a, b and c.
async fn report_of(tables: &str, subtasks: u32, values: impl Fn(&Assignment) -> Vec<f64>) -> Value {
    let test_job = TestJob::new("", tables);
    test_job.edit("job.toml", "out.txt", "out.npy");
    test_job.edit("job.toml", "subtasks = 12", &format!("subtasks = {subtasks}"));
    let compute = |run: &Assignment| SimulatedRun::of_values(run, &values(run));
    test_job.run_on(SimulatedExecutor::new(members("a b c"), compute)).await
}

fn assert_done_without_blame(report: &Value) {
    assert_eq!((report["state"].as_str(), caught(report)), (Some("done"), vec![]), "{report:#}");
}

#[tokio::test]
async fn chance_blames_no_node_however_the_values_vary() {
    let few = |run: &Assignment| noise_of(run, 4);
    let dominant = |run: &Assignment| {
        let mut values = noise_of(run, 300);
        values[0] *= 100.0;
        values
    };
    let together = |run: &Assignment| vec![noise_of(run, 1)[0]; 300];
    for values in [few, dominant, together] {
        assert_done_without_blame(&report_of(CALIBRATED, 24, values).await);
    }
}

#[tokio::test]
async fn one_outlier_is_rejected_and_blames_nobody_even_on_the_only_node() {
    let test_job = TestJob::new("", CALIBRATED);
    test_job.edit("job.toml", "out.txt", "out.npy");
    let compute = |run: &Assignment| {
        let scale = if (run.order.subtask, run.order.serial) == (3, 0) { 4.0 } else { 1.0 };
        let values = Vec::from_iter(noise_of(run, 300).iter().map(|value| value * scale));
        SimulatedRun::of_values(run, &values)
    };
    let report = test_job.run_on(SimulatedExecutor::new(members("a"), compute)).await;
    assert_done_without_blame(&report);
    let rejected = report["results"]["3"]["rejected"].to_string();
    assert!(rejected.contains("the farthest of 8 trusted samples"), "{report:#}");
}

#[tokio::test]
async fn an_outlier_that_its_seed_explains_is_accepted() {
    let first_seed = std::cell::OnceCell::new();
    let values = |run: &Assignment| {
        let seed = &run.order.environment["RIGBOOT_SEED"];
        if first_seed.get_or_init(|| seed.clone()) == seed { vec![1e6] } else { noise(seed, 1) }
    };
    let report = report_of(CALIBRATED, 1, values).await;
    assert_done_without_blame(&report);
    assert_eq!(report["results"]["0"]["rejected"], Value::Array(vec![]));
}

#[tokio::test]
async fn a_retest_catches_twice_the_noise_even_beside_a_dominant_value() {
    for dominance in [1.0, 100.0] {
        let values = |run: &Assignment| {
            let scale = if is_on(run, "c") { 2.0 } else { 1.0 };
            let mut values = Vec::from_iter(noise_of(run, 512).iter().map(|value| value * scale));
            values[0] *= dominance;
            values
        };
        let report = report_of(CALIBRATED, 6, values).await;
        assert!(matches!(&caught(&report)[..], [only] if only.starts_with("c: ")), "{report:#}");
        assert_eq!(
            (report["state"].as_str(), &report["nodes"]["c"]["accepted"]),
            (Some("done"), &0.into())
        );
    }
}

#[tokio::test]
async fn the_users_distance_catches_a_cheat_by_the_same_retest() {
    let distance = "echo $(($(cat $0/out.txt) - $(cat $1/out.txt))) | tr -d -";
    let tables = format!(
        "verify.spot.on = 'trusted'\ncompare = {{ by = 'command', calibrate = true, run = ['sh', '-c', '{distance}'] }}"
    );
    let test_job =
        TestJob::new("echo $((RIGBOOT_SEED % 1000 ${wrong:++ 100000})) >out.txt", &tables);
    test_job.edit("job.toml", "subtasks = 12", "subtasks = 3");
    let report = test_job.run("a b c").await;
    assert!(
        matches!(&caught(&report)[..], [only] if only.starts_with("c: ") && only.contains("retest")),
        "{report:#}"
    );
}

#[tokio::test]
async fn a_last_bit_blames_no_node_under_any_policy() {
    let by_command =
        "compare = { by = 'command', run = ['sh', '-c', 'cmp $0/out.npy $1/out.npy'] }";
    let tolerance = r#"set by = "tolerance" and absolute = 9e-16"#;
    for (tables, advice) in [
        ("[verify.redundant]", tolerance),
        ("verify.redundant.overlap = 1", tolerance),
        ("verify.spot.on = 'trusted'", tolerance),
        ("verify.sequential = { on = 'trusted', steps = 1, dump = '{step}.npy' }", tolerance),
        (CALIBRATED, "set absolute = 9e-16"),
        (&format!("verify.spot.on = 'trusted'\n{by_command}"), "allow for rounding"),
        (
            r"verify.command.run = ['sh', '-c', 'tail -c 8 out.npy | od -tx8 | grep 3ff0000000000000']",
            "allow for rounding",
        ),
    ] {
        let values = |run: &Assignment| vec![if is_on(run, "c") { 1.0_f64.next_up() } else { 1.0 }];
        let report = report_of(tables, 6, values).await;
        assert_done_without_blame(&report);
        assert!(
            report["warnings"].to_string().contains(&advice.replace('"', "\\\"")),
            "{tables}: {report:#}"
        );
    }
}

#[tokio::test]
async fn after_a_near_miss_no_result_of_that_node_stays_unchecked() {
    let values = |run: &Assignment| vec![if is_on(run, "c") { 1.0_f64.next_up() } else { 1.0 }];
    // None of c's 20 results is checked once in a million runs.
    let report = report_of("verify.spot = { on = 'trusted', when = 0.5 }", 60, values).await;
    assert_done_without_blame(&report);
    assert!(report["nodes"]["c"].is_null(), "{report:#}");
}

#[tokio::test]
async fn a_file_that_cannot_be_measured_blames_only_if_the_job_asks_for_exact_bytes() {
    for (compare, is_caught) in [("", false), ("compare.by = 'exact'", true)] {
        let test_job = TestJob::new(
            r"printf '\377%s' $wrong >out.bin",
            &format!("verify.spot.on = 'trusted'\n{compare}"),
        );
        test_job.edit("job.toml", "out.txt", "out.bin");
        let report = test_job.run("a b c").await;
        assert_eq!(
            (report["state"].as_str(), !caught(&report).is_empty()),
            (Some("done"), is_caught)
        );
        assert_eq!(report["nodes"]["c"]["accepted"].as_u64().unwrap_or(0), 0);
    }
}

#[tokio::test]
async fn first_means_the_first_check_that_a_node_passes() {
    let no_verdict =
        "compare = { by = 'command', run = ['sh', '-c', '! grep x $0/out.txt || kill -9 $$'] }";
    let test_job = TestJob::new(WORK, &format!("verify.spot.when = 'first'\n{no_verdict}"));
    let report = test_job.run("a b c").await;
    test_job.assert_right(&report);
    assert_eq!(caught(&report), [""; 0]);

    let report = TestJob::new("count", "verify.spot.when = 'first'").run("a b").await;
    assert_eq!(report["runs"], 14);
}

#[tokio::test]
async fn a_faulty_trusted_node_that_passes_only_itself_blames_nobody() {
    let values = |run: &Assignment| vec![if is_on(run, "a") { 2.0 } else { 1.0 }];
    let report = report_of("verify.spot.on = 'trusted'", 6, values).await;
    assert_done_without_blame(&report);
    assert!(report["warnings"].to_string().contains("no other node agrees"), "{report:#}");
}
