//! Sweeps, folders, logs and subtasks of several nodes, with real processes.

use serde_json::json;

use super::*;
use crate::logs::LogQuery;

impl TestJob {
    /// Makes a job of one subtask, with these lines in the place of its `output`.
    fn single(script: &str, lines: &str) -> Self {
        let test_job = Self::new(script, "");
        test_job.edit("job.toml", "subtasks = 12", "subtasks = 1");
        test_job.edit("job.toml", "output = [{ name = 'out.txt' }]", lines);
        test_job
    }

    async fn run_locally(&self) -> Value {
        self.run_on(LocalExecutor::with_slots(2).unwrap()).await
    }

    fn delivered(&self) -> String {
        let top = self.0.path().join("out/subtasks");
        let entries = walkdir::WalkDir::new(&top).sort_by_file_name().into_iter().flatten();
        let files = entries.filter(|entry| entry.file_type().is_file());
        let name = |entry: walkdir::DirEntry| {
            entry.path().strip_prefix(&top).unwrap().display().to_string()
        };
        Vec::from_iter(files.map(name)).join(" ")
    }
}

#[tokio::test]
async fn a_sweep_gives_each_subtask_its_values_as_text_and_the_report_names_them() {
    let lines = "output = [{ name = 'out' }]\nparameters = { a = [1, 2], b = ['$(id); *', 'x'] }
        verify.command.run = ['sh', '-c', '[ \"$(cat out)\" = \"$PARAMETER_A $PARAMETER_B\" ]']";
    let test_job = TestJob::single(
        r#"[ $RIGBOOT_SUBTASK != 3 ] && echo "$PARAMETER_A $PARAMETER_B" >out"#,
        lines,
    );
    test_job.edit("job.toml", "subtasks = 1", "");
    let report = test_job.run_locally().await;
    assert_eq!((&report["accepted"], &report["subtasks"]), (&json!(3), &json!(4)), "{report:#}");
    assert_eq!(test_job.read("out/subtasks/2/out"), "2 $(id); *\n");
    assert_eq!(report["sweep"]["3"], json!({ "a": "2", "b": "x" }));
    assert_eq!(test_job.read("out/subtasks/1.parameters.json"), "{\"a\":\"1\",\"b\":\"x\"}\n");
    test_job.edit("job.toml", "[1, 2]", "[2, 1]");
    let refusal = test_job.open(&executor("a")).await.err().unwrap().to_string();
    assert!(refusal.contains("a list of parameters"), "{refusal}");
}

#[tokio::test]
async fn folders_and_patterns_bring_back_their_files_and_no_others() {
    let script = "mkdir -p saved/deep step-1; echo x | tee saved/deep/a 'saved/b (1).json' step-1/c a.txt left >/dev/null
        ln -s deep/a saved/latest; ln -s /etc/passwd saved/foreign; mkfifo saved/pipe";
    let outputs = "output = [{ name = 'saved/' }, { name = 'step-*' }, { name = '*.txt' }, { name = '*.png', min_bytes = 0 }]";
    let test_job = TestJob::single(script, &format!("{outputs}\nverify.spot.when = 'every'"));
    let report = test_job.run_locally().await;
    assert_eq!(report["state"], "done", "{report:#}");
    assert_eq!(
        test_job.delivered(),
        "0/a.txt 0/saved/b (1).json 0/saved/deep/a 0/saved/latest 0/step-1/c"
    );
    for (output, cause) in [
        ("name = 'saved'", "saved is a folder; write name = \"saved/\""),
        ("name = 'saved/', max_bytes = 5", "saved is over its max_bytes of 5"),
        ("name = 'saved/', format = 'json'", "saved/b (1).json: "),
        ("name = '*.png'", "it wrote no *.png"),
    ] {
        let report =
            TestJob::single(script, &format!("output = [{{ {output} }}]")).run_locally().await;
        assert!(report["cause"].as_str().unwrap().contains(cause), "{report:#}");
    }
}

#[tokio::test]
async fn a_node_that_leaves_a_file_out_of_a_folder_is_caught() {
    let test_job = TestJob::new(
        r#"mkdir d; echo 1 >d/a; [ -n "$wrong" ] || echo 2 >d/b"#,
        "verify.spot.when = 'every'",
    );
    test_job.edit("job.toml", "out.txt", "d/");
    let report = test_job.run_on(executor("a c")).await;
    assert!(
        matches!(&caught(&report)[..], [only] if only.contains("it wrote no d/b")),
        "{report:#}"
    );
}

#[tokio::test]
async fn a_large_folder_of_inputs_travels_as_a_pack_and_a_change_in_it_is_noticed() {
    let script = "[ $RIGBOOT_SUBTASK = 0 ] && data/run >out && cat data/*/* | wc -l >>out";
    let test_job = TestJob::single(script, "output = [{ name = 'out' }]");
    let data = test_job.0.path().join("data");
    let folder = data.join("long name ".repeat(20));
    fs::create_dir_all(&folder).unwrap();
    (0..1500).for_each(|number| fs::write(folder.join(format!("#{number}")), "x\n").unwrap());
    rigboot_delivery::files::replace(data.join("run"), 0o755, "#!/bin/sh\necho ran").unwrap();
    test_job.edit("job.toml", "inputs = [", "inputs = ['data', ");
    test_job.edit("job.toml", "subtasks = 1", "subtasks = 2\nattempts = 1");
    test_job.run_locally().await;
    assert_eq!(test_job.read("out/subtasks/0/out"), "ran\n1500\n");
    let job = Submission::spool_in(&test_job.0.path().join("out")).job(1).unwrap();
    assert_eq!(job.manifest().unwrap().task.input_blobs().count(), 2);
    assert_eq!(test_job.run_locally().await["accepted"], 1);
    fs::write(folder.join("#7"), "y\n").unwrap();
    let refusal = test_job.open(&executor("a")).await.err().unwrap().to_string();
    assert!(refusal.starts_with("a folder of inputs has changed"), "{refusal}");
}

#[tokio::test]
async fn a_subtask_of_several_nodes_has_all_their_files_and_logs_and_fails_with_any_of_them() {
    let script = r#"echo "$PET_NODE_RANK of $PET_NNODES at $MASTER_ADDR"; mkdir d
        echo $MASTER_PORT >d/port; echo x >d/shard-$NODE_RANK; echo $NODE_RANK >d/rank"#;
    let lines = "output = [{ name = 'd/' }]\nresources.nodes = 2";
    let test_job = TestJob::single(script, lines);
    assert_eq!(test_job.run_locally().await["state"], "done");
    assert_eq!(
        test_job.delivered(),
        "0/d/port 0/d/rank 0/d/shard-0 0/d/shard-1 0/rank-1/d/rank 0.log 0.rank-1.log"
    );
    assert_eq!(test_job.read("out/subtasks/0.rank-1.log"), "1 of 2 at localhost\n");

    let test_job =
        TestJob::single("[ $NODE_RANK = 1 ] || sleep 600; printf 'one\\ntwo'; exit 3", lines);
    let report = test_job.run_locally().await;
    assert_eq!((&report["runs"], caught(&report)), (&json!(3), vec![]), "{report:#}");
    assert_eq!(test_job.delivered(), "0.unfinished.rank-1.log");
    let job = Submission::spool_in(&test_job.0.path().join("out")).job(1).unwrap();
    let pieces = LogQuery::default().answer(&job).unwrap().pieces;
    assert_eq!(
        Vec::from_iter(pieces.iter().flat_map(|piece| piece.lines())),
        ["one", "two"].repeat(3)
    );
}

#[tokio::test]
async fn a_subtask_of_several_nodes_is_retried_on_the_same_ones_and_none_is_blamed() {
    let test_job = TestJob::single("", "output = [{ name = 'out' }]\nresources.nodes = 2");
    let refusal =
        test_job.open(&SimulatedExecutor::new(members("a"), |_: &_| unreachable!())).await;
    assert!(refusal.err().unwrap().to_string().starts_with("each subtask needs 2 nodes"));
    let executor =
        SimulatedExecutor::new(members("a b"), |run: &Assignment| match run.order.serial {
            0 | 1 => SimulatedRun::default(),
            _ => SimulatedRun::of_values(run, &[1.0]),
        });
    let report = test_job.run_on(executor).await;
    assert_eq!((&report["state"], caught(&report)), (&json!("done"), vec![]), "{report:#}");
}
