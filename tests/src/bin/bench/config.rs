//! What it costs the head to follow a configuration in which each of 5,000 nodes has its own files.

use std::fs;
use std::time::{Duration, Instant};

use rigboot_tests::{Data, Site, wait_for_text};

use crate::table::Table;
use crate::usage::cpu_seconds;

const NODES: u32 = 5000;
/// This is the longest pause between two scans of the directory.
const IDLE_TIME: Duration = Duration::from_secs(120);
const SETTLING_TIME: Duration = Duration::from_secs(15);

pub fn run() -> Table {
    let entry = |node: u32| {
        format!(
            "[[node]]\nmac = '02:00:00:00:{:02x}:{:02x}'\nname = 'rig{node}'\n",
            node >> 8,
            node & 255
        )
    };
    let mut site =
        Site::new(Data::with_filler("bench-config"), &String::from_iter((0..NODES).map(entry)));
    let write = |path: String, text: &str| {
        let path = site.data.layout().config().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    };
    for node in 0..NODES {
        write(format!("env/nodes/rig{node}.env"), &format!("WORKER=rig{node}"));
        write(format!("files/nodes/rig{node}/etc/miner.conf.j2"), "worker = {{ env.WORKER }}");
    }
    let mut table = Table::default();
    let started = Instant::now();
    site.start_head();
    table.add("seconds until the head answers", started.elapsed().as_secs_f64());

    let head = site.head.as_ref().unwrap().id();
    std::thread::sleep(SETTLING_TIME);
    let before = cpu_seconds(head);
    std::thread::sleep(IDLE_TIME);
    let percent = (cpu_seconds(head) - before) / IDLE_TIME.as_secs_f64() * 100.0;
    table.at_most("percent of a core that the idle head takes", percent, 2.0);

    let started = Instant::now();
    site.data.write("config/files/nodes/rig1/etc/new", "");
    wait_for_text("configuration applied", || site.head_log());
    table.add("seconds until a new file is in force", started.elapsed().as_secs_f64());
    table
}
