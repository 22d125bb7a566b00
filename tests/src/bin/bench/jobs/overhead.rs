//! 1,000 subtasks that do next to nothing, as a job and as a bare array, on the same real Slurm.

use std::time::Instant;

use rigboot_formats::wire::Inventory;
use rigboot_tests::agent::Rig;
use rigboot_tests::{Site, cluster};

use crate::table::Table;

const NODES: u8 = 4;
const WORK: &str = "echo done >out.txt";

pub fn measure(table: &mut Table) {
    let site = Site::start(
        "bench-jobs-overhead",
        &format!("allow_other_dhcp = true\n{}", cluster::node_entries(NODES)),
    );
    site.release_empty_slurm_plugin();
    let _slurm = site.start_slurm("slurm.log");
    let rigs = Vec::from_iter(
        (1..=NODES).map(|number| Rig::switch_on(&site, number, Inventory::default())),
    );
    let _members = Vec::from_iter(rigs.iter().map(|rig| site.join_slurm(rig, "")));
    (1..=NODES).for_each(|number| site.wait_for_sinfo(&format!("rig{number} idle")));
    let job = format!(
        "name = 'short'\ncommand = ['sh', '-c', '{WORK}']\nsubtasks = 1000\noutput = [{{ name = 'out.txt' }}]"
    );
    site.data.write("short.toml", job);

    // `sbatch --wait` looks up to half a minute too late.
    let bare = format!(
        "as_ml sbatch --array=0-999 --chdir=/tmp --output=/dev/null --wrap '{WORK}'
        while squeue --noheader | grep . >/dev/null; do sleep 0.5; done"
    );
    let time = |script: &str| {
        let started = Instant::now();
        site.as_user(script);
        started.elapsed().as_secs_f64()
    };
    let bare = time(&bare);
    let ours = time("rigboot job submit short.toml");
    table.add("1,000 short subtasks: a bare array, s", bare);
    table.add("1,000 short subtasks: a job, with its results delivered, s", ours);
    table.at_most("1,000 short subtasks: the job's time over the array's", ours / bare, 1.2);
}
