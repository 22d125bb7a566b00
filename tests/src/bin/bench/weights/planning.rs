//! Plans a mixture of experts with a trillion parameters, from 256 ranks to 128.

use std::process::Command;
use std::time::Instant;

use rigboot_formats::command::output_of;
use rigboot_tests::{Data, program};
use serde_json::{Map, Value, json};

use crate::table::Table;

const HIDDEN: u64 = 7168;
const EXPERTS: u64 = 384;

/// Experts lie on 128 ranks, twice over. All else is cut over all 256, across FP8 blocks.
const TRAINING: &str = "
[[tensors]]\nname = '*.experts.*'\nshard = 0\nshards = 128
[[tensors]]\nname = '*'\nshard = 0";

/// Experts are cut over all ranks, and the rest over groups of eight.
const SERVING: &str = "
[[tensors]]\nname = '*.experts.gate_up'\nfuse = ['*.experts.gate', '*.experts.up']\nfuse_dim = 1\nshard = 0\ndtype = 'F8_E4M3'
[[tensors]]\nname = '*.experts.down'\nshard = 0\ndtype = 'F8_E4M3'
[[tensors]]\nname = '*.qkv'\nfuse = ['*.q', '*.k', '*.v']\nshard = 0\nshards = 8\ndtype = 'F8_E4M3'
[[tensors]]\nname = '*.o'\nshard = 1\nshards = 8\ndtype = 'F8_E4M3'
[[tensors]]\nname = 'vocabulary.*'\nshard = 0\nshards = 8";

/// These layouts give the most pieces that there can be: each sender has some of each tensor for each receiver.
const BY_ROWS: &str =
    "[[tensors]]\nname = '*.experts.*'\nshard = 1\n[[tensors]]\nname = '*'\nshard = 0";
const BY_COLUMNS: &str = "
[[tensors]]\nname = '*.experts.*'\nshard = 2\n[[tensors]]\nname = '*.norm'\n[[tensors]]\nname = '*'\nshard = 1";

fn shapes() -> Vec<(String, Vec<u64>)> {
    let layer = [
        ("experts.gate", vec![EXPERTS, 2048, HIDDEN]),
        ("experts.up", vec![EXPERTS, 2048, HIDDEN]),
        ("experts.down", vec![EXPERTS, HIDDEN, 2048]),
        ("router", vec![EXPERTS, HIDDEN]),
        ("q", vec![8192, HIDDEN]),
        ("k", vec![1024, HIDDEN]),
        ("v", vec![1024, HIDDEN]),
        ("o", vec![HIDDEN, 8192]),
        ("attention.norm", vec![HIDDEN]),
        ("mixture.norm", vec![HIDDEN]),
    ];
    let layers =
        (0..60).flat_map(|n| layer.clone().map(|(name, shape)| (format!("{n}.{name}"), shape)));
    layers
        .chain(["in", "out"].map(|end| (format!("vocabulary.{end}"), vec![163_840, HIDDEN])))
        .collect()
}

pub fn run(table: &mut Table) {
    let data = Data::empty("bench-weights");
    let shapes = shapes();
    let parameters: u64 = shapes.iter().map(|(_, shape)| shape.iter().product::<u64>()).sum();
    table.add("256 to 128: parameters, billions", parameters as f64 / 1e9);
    let entry = |(name, shape)| (name, json!({"dtype": "BF16", "shape": shape}));
    data.write(
        "shapes.json",
        Value::from(Map::from_iter(shapes.into_iter().map(entry))).to_string(),
    );
    for (case, sending, receiving) in [
        ("experts to FP8", TRAINING, SERVING),
        ("rows to columns", BY_ROWS, BY_COLUMNS),
        ("copies to FP8", "[[tensors]]\nname = '*'", SERVING),
    ] {
        data.write("send.toml", sending);
        data.write("receive.toml", receiving);
        let line = "plan shapes.json --senders 256 --receivers 128 --json \
                    --send-layout send.toml --receive-layout receive.toml";
        let mut time = Command::new("/usr/bin/time");
        time.current_dir(&data.0).args(["--format=%M", "--output=peak"]);
        let started = Instant::now();
        let plan = output_of(time.arg(program("rigboot-weights")).args(line.split(' '))).unwrap();
        let seconds = started.elapsed().as_secs_f64();
        let plan: Value = serde_json::from_str(&plan).unwrap();
        let excess = |side: &str| {
            let loads: Vec<f64> = serde_json::from_value(plan[side].clone()).unwrap();
            let ideal = loads.iter().sum::<f64>() / loads.len() as f64;
            100.0 * (loads.into_iter().fold(0.0, f64::max) / ideal - 1.0)
        };
        let peak: f64 = std::fs::read_to_string(data.path("peak")).unwrap().trim().parse().unwrap();
        let name = |what| format!("256 to 128, {case}: {what}");
        table.add(name("planning, s"), seconds);
        table.at_most(name("peak memory, MB"), peak * 1024.0 / 1e6, 1000.0);
        let excess = excess("sender_links").max(excess("receiver_links"));
        table.at_most(name("busiest link over the ideal, %"), excess, 5.0);
    }
}
