//! The example jobs, on this machine alone.

use std::path::PathBuf;

use rigboot_formats::command::output_of;
use rigboot_lab::Network;
use rigboot_tests::{Data, assert_contains, cluster};

/// This makes a small copy of the render example, and renders all of it at once as `whole.ppm`.
pub const SMALL_RENDER: &str = "
    cp -r /examples/render . && sed -i 's/^width = .*/width = 64/; s/^subtasks = .*/subtasks = 6/; s/^band_rows = .*/band_rows = 20/; s/^parts = .*/parts = 20/' render/job.toml
    povray render/scene.pov -D +W64 +H120 +FP +Owhole.ppm 2>/dev/null
";
pub const PICTURE_IS_RIGHT: &str =
    "pngtopnm render-results/picture.png | cmp - <(pamtopnm whole.ppm)";

const SUBMIT: &str = "rigboot job submit --local --slots 2";

fn run(data: &Data, script: &str) -> String {
    let network = Network::new(None).unwrap();
    output_of(&mut cluster::machine(&network, data, "desk", script)).unwrap()
}

#[test]
fn the_render_example_gives_the_picture_that_one_whole_run_gives() {
    let script = format!("{SMALL_RENDER}{SUBMIT} render/job.toml\n{PICTURE_IS_RIGHT}");
    assert_contains(
        &run(&Data::empty("job-render"), &script),
        "6 of 6 subtasks accepted, 6 of them checked",
    );
}

/// Runs an example whose `program` also runs the line `shortcut` on the second of two nodes.
/// Returns the folder of the results.
fn assert_shortcut_is_caught(example: &str, program: &str, shortcut: &str, cause: &str) -> PathBuf {
    let data = Data::empty(&format!("job-{example}"));
    let before_last_line = format!("$i if os.environ.get('RIGBOOT_NODE') == 'local-2': {shortcut}");
    data.write("shortcut.sed", before_last_line);
    let script = format!(
        "cp -r /examples/{example} . && sed -i -f shortcut.sed {example}/{program}
        sed -i 's/^walks = .*/walks = 100/' {example}/job.toml
        {SUBMIT} {example}/job.toml"
    );
    run(&data, &script);
    let results = format!("{example}-results");
    let report = data.job_report(&results);
    assert_contains(report["nodes"]["local-2"]["caught"].as_str().unwrap(), cause);
    assert_eq!(report["nodes"]["local-1"]["accepted"], report["subtasks"], "{report:#}");
    data.path(results)
}

#[test]
fn the_monte_carlo_example_catches_a_node_that_takes_fewer_samples() {
    let shortcut = "os.environ['PARAMETER_WALKS'] = '25'";
    let results =
        assert_shortcut_is_caught("monte-carlo", "plate.py", shortcut, "all its runs in a retest");
    assert!(results.join("mean.npy").exists());
}

#[test]
fn the_training_example_catches_a_node_that_trains_on_fewer_batches() {
    let results = assert_shortcut_is_caught(
        "training",
        "train.py",
        "BATCHES = 200",
        "values outside the tolerance",
    );
    assert!(results.join("best.npy").exists());
}

#[test]
fn a_hang_up_or_a_kill_ends_the_subtasks_of_a_local_job_which_then_resumes() {
    let data = Data::empty("job-hang-up");
    data.write(
        "job.toml",
        "name = 'slow'\nsubtasks = 2\noutput = [{ name = 'out' }]
        command = ['sh', '-c', 'echo x >out; [ -e /data/notes/go ] || { setsid sleep 6000 & wait; }']",
    );
    let script = format!(
        r#"mkdir -m 777 notes
        sleepers() {{ grep -lsxz 600[0] /proc/[0-9]*/cmdline | wc -l; }}
        for signal in HUP KILL; do
            env --default-signal=HUP {SUBMIT} --share notes job.toml &
            until [ "$(sleepers)" = 2 ]; do kill -0 $!; sleep 0.1; done
            kill -$signal $!; wait $! || :
            [ $signal = KILL ] || [ -z "$(ls /tmp)" ]
            for try in $(seq 600); do [ "$(sleepers)" = 0 ] || sleep 0.1; done
            [ "$(sleepers)" = 0 ]
        done
        touch notes/go; {SUBMIT} --share notes job.toml"#
    );
    assert_contains(&run(&data, &script), "slow: done");
}
