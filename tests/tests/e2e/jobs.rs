//! The example jobs, on this machine alone.

use rigboot_lab::{Network, output_of};
use rigboot_tests::{Data, assert_contains, cluster};

/// Copies the render, made small, and renders all of it at once as `whole.ppm`.
pub const SMALL_RENDER: &str = "
    cp -r /examples/render . && sed -i 's/^width = .*/width = 64/; s/^subtasks = .*/subtasks = 6/; s/^band_rows = .*/band_rows = 20/; s/^parts = .*/parts = 20/' render/job.toml
    povray render/scene.pov -D +W64 +H120 +FP +Owhole.ppm 2>/dev/null
";
pub const PICTURE_IS_RIGHT: &str =
    "pngtopnm render-results/picture.png | cmp - <(pamtopnm whole.ppm)";

#[test]
fn the_examples_run_locally_and_each_catches_its_own_kind_of_cheat() {
    let (data, network) = (Data::empty("job-examples"), Network::new(None).unwrap());
    let run =
        |script: &str| output_of(&mut cluster::machine(&network, &data, "desk", script)).unwrap();
    let submit = "rigboot job submit --local --slots 2";
    let said = run(&format!("{SMALL_RENDER}{submit} render/job.toml\n{PICTURE_IS_RIGHT}"));
    assert_contains(&said, "6 of 6 subtasks accepted, 6 of them checked");

    for (example, program, cheat, cause) in [
        (
            "monte-carlo",
            "plate.py",
            "os.environ['PARAMETER_WALKS'] = '25'",
            "where a second sample is",
        ),
        ("training", "train.py", "BATCHES = 200", "values outside the tolerance"),
    ] {
        let before_last_line =
            format!("$i if os.environ.get('RIGBOOT_NODE') == 'local-2': {cheat}");
        data.write("cheat.sed", before_last_line);
        run(&format!(
            "cp -r /examples/{example} . && sed -i -f cheat.sed {example}/{program}
            sed -i 's/^walks = .*/walks = 100/' {example}/job.toml
            {submit} {example}/job.toml"
        ));
        let report = data.job_report(&format!("{example}-results"));
        assert_contains(report["nodes"]["local-2"]["caught"].as_str().unwrap(), cause);
        assert_eq!(report["nodes"]["local-1"]["accepted"], report["subtasks"], "{report:#}");
    }
    assert!(
        data.path("monte-carlo-results/mean.npy").exists()
            && data.path("training-results/best.npy").exists()
    );
}
