//! The render example as it ships: what its checks cost, and whom they catch.

use rigboot_formats::command::output_of;
use rigboot_lab::Network;
use rigboot_tests::{Data, cluster};

use super::percent;
use crate::table::Table;

const JOBS: usize = 50;
const DISHONEST_NODES: [&str; 2] = ["local-1", "local-3"];

/// For the many trials, POV-Ray's place is taken by a copy of its picture. Dishonest nodes dim
/// their bands of odd number by a tenth, from the top down to the row `PARAMETER_DIMMED`.
const REPLAY: &str = r#"#!/bin/sh
    picture=/usr/local/share/picture.ppm
    case $RIGBOOT_NODE/$((RIGBOOT_SUBTASK % 2)) in local-[13]/1) ;; *) exec ln -s $picture all.ppm ;; esac
    top=$((RIGBOOT_SUBTASK * PARAMETER_BAND_ROWS))
    pamcut -top $top -height $PARAMETER_DIMMED $picture | pamfunc -multiplier 0.9 | pnmpaste - 0 $top $picture >all.ppm
"#;

pub fn measure(table: &mut Table) {
    let data = Data::empty("bench-jobs-render");
    let network = Network::new(None).unwrap();
    let run =
        |script: &str| output_of(&mut cluster::machine(&network, &data, "desk", script)).unwrap();
    run(
        "rigboot job submit --local /examples/render/job.toml; pngtopnm render-results/picture.png >picture.ppm",
    );
    let report = data.job_report("render-results");
    let [work, extra] = ["work_seconds", "extra_seconds"].map(|key| report[key].as_f64().unwrap());
    table.add("render: CPU, s", work);
    table.at_most("render: % extra (theory 2.5, and POV-Ray's start)", 100.0 * extra / work, 10.0);

    data.write("povray", REPLAY);
    // The theory takes each node to get six bands, each of them odd by chance.
    for (dimmed, what) in [
        (40, "that corrupt half of their tiles (theory 98)"),
        (20, "that corrupt half of those tiles' rows (theory 82)"),
    ] {
        run(&format!(
            "install povray /usr/local/bin; install -D -m 644 picture.ppm /usr/local/share/picture.ppm
            cp -r /examples/render /tmp; sed -i -e '/^.merge/,$d' -e '/^width/a dimmed = {dimmed}' /tmp/render/job.toml
            for job in $(seq {JOBS}); do
                rigboot job submit --local --slots 4 /tmp/render/job.toml --out {dimmed}-$job
            done"
        ));
        let reports =
            Vec::from_iter((1..=JOBS).map(|job| data.job_report(&format!("{dimmed}-{job}"))));
        let caught = |nodes: [&str; 2]| {
            let tallies =
                reports.iter().flat_map(|report| nodes.map(|node| &report["nodes"][node]));
            percent(tallies.filter(|tally| tally["caught"].is_string()).count(), 2 * JOBS)
        };
        let what = format!("render: % caught of nodes {what}");
        match dimmed {
            40 => table.at_least(what, caught(DISHONEST_NODES), 95.0),
            _ => table.add(what, caught(DISHONEST_NODES)),
        }
        table.add(
            "render: % caught of the honest nodes beside them (theory 0)",
            caught(["local-2", "local-4"]),
        );
    }
}
