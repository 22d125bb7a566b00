//! Running `rigboot-pos` by itself, with the seed that Chia's plot has.

use std::process::Command;

use serde_json::Value;

use crate::chia::SEED;
use crate::{outputs_of, program};

/// Returns the exit code and both outputs. `line` is split at spaces.
pub fn run(line: &str) -> (i32, String) {
    let outputs = outputs_of(Command::new(program("rigboot-pos")).args(line.split(' ')));
    (outputs.code.unwrap(), outputs.both())
}

pub fn prove(options: &str) -> Vec<(u32, String)> {
    let (status, lines) = run(&format!("prove --seed {SEED} {options}"));
    assert_eq!(status, 0, "{lines}");
    let answer = |line| {
        let answer: Value = serde_json::from_str(line).unwrap();
        (answer["index"].as_u64().unwrap() as u32, answer["proof"].as_str().unwrap().into())
    };
    lines.lines().map(answer).collect()
}

pub fn verify((index, proof): &(u32, String), options: &str) -> (i32, String) {
    run(&format!("verify --seed {SEED} --index {index} --proof {proof}{options}"))
}
