//! `rigboot-pos` on one machine, and beside Chia's own code.

use std::io::Read;
use std::process::{Command, Stdio};

use rigboot_lab::output_of;
use rigboot_tests::chia::{self, SEED};
use rigboot_tests::{Data, assert_contains, program};
use serde_json::Value;

/// The exit status, and all that it printed. The words of `line` hold no spaces.
fn run(line: &str) -> (i32, String) {
    let output = Command::new(program("rigboot-pos")).args(line.split(' ')).output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}

fn prove(options: &str) -> Vec<(u32, String)> {
    let (status, lines) = run(&format!("prove --seed {SEED} {options}"));
    assert_eq!(status, 0, "{lines}");
    let answer = |line| {
        let answer: Value = serde_json::from_str(line).unwrap();
        (answer["index"].as_u64().unwrap() as u32, answer["proof"].as_str().unwrap().into())
    };
    lines.lines().map(answer).collect()
}

fn verify((index, proof): &(u32, String), options: &str) -> (i32, String) {
    run(&format!("verify --seed {SEED} --index {index} --proof {proof}{options}"))
}

#[test]
fn chia_accepts_our_proofs_and_we_accept_its() {
    let (data, ours) = (Data::empty("chia"), prove("--challenges 0..200"));
    assert!(ours.len() > 100);
    assert_eq!(chia::accepted(&ours), ours.len());
    assert_eq!(chia::accepted(&[(ours[0].0, ours[1].1.clone())]), 0);

    chia::plot(&data.0);
    let theirs = chia::proofs(&data.0, 200);
    assert!(theirs.len() > 100);
    for answer in &theirs {
        assert_eq!(verify(answer, ""), (0, String::new()));
    }
}

#[test]
fn proofs_do_not_depend_on_the_options_and_bad_input_is_explained() {
    let proofs = prove("--challenges 32700..99999999999 --k 15");
    assert_eq!(proofs, prove("--challenges 32700..32768 --k 15 --threads 5 --scalar"));
    let (index, proof) = &proofs[0];
    assert_eq!(verify(&proofs[0], " --k 15").0, 0);
    for (outcome, status, wanted) in [
        (verify(&(index + 1, proof.clone()), " --k 15"), 1, "invalid: it answers index"),
        (verify(&proofs[0], ""), 1, "it has 240 hexadecimal digits, and K = 20 takes 320"),
        (verify(&(0, "xyz".into()), ""), 2, "expected 16·K hexadecimal digits"),
        (verify(&proofs[0], " --k 26"), 2, "K must be a whole number from 15 to 25"),
        (verify(&proofs[0], " --k -1"), 2, "K must be a whole number from 15 to 25"),
        (run("prove --seed 01 --challenges 0..1"), 2, "expected 64 hexadecimal digits"),
        (run(&format!("prove --seed {SEED} --challenges 7")), 2, "write it as 0..1000"),
        (run(&format!("prove --seed {SEED} --challenges 7..6")), 2, "it ends before it begins"),
        (run("bench --threads 0"), 2, "0 is not in 1..=1024"),
        (run("bench --k 15"), 0, "verifying a proof"),
    ] {
        assert_contains(&outcome.1, wanted);
        assert_eq!(outcome.0, status, "{wanted}");
    }
}

#[test]
fn a_size_that_would_not_fit_is_refused() {
    let data = Data::empty("small-ram");
    data.write("meminfo", "MemTotal: 1000000 kB\nMemAvailable: 700000 kB\n");
    let script = r#"mount --bind meminfo /proc/meminfo && exec "$0" prove --seed "$1" --challenges 0..9 --k "$2""#;
    let prove_at = |k: &str| {
        let mut unshare = Command::new("unshare");
        unshare.current_dir(&data.0).args(["--mount", "sh", "-c", script]);
        output_of(unshare.arg(program("rigboot-pos")).args([SEED, k]))
    };
    assert_contains(&prove_at("16").unwrap(), "proof");
    let refusal = prove_at("24").unwrap_err().to_string();
    assert_contains(&refusal, "a plot of K = 24 does not fit: it needs 1");
    assert_contains(&refusal, "and 652.8 MB can be spared");
}

#[test]
fn the_prover_is_the_first_to_go_when_ram_runs_out_and_ends_quietly_with_its_reader() {
    let mut prover = Command::new(program("rigboot-pos"));
    prover.args(["prove", "--seed", SEED, "--challenges", "0..30000", "--k", "15"]);
    let mut prover = prover.stdout(Stdio::piped()).spawn().unwrap();
    let mut proofs = prover.stdout.take().unwrap();
    proofs.read_exact(&mut [0]).unwrap();
    let adjustment = std::fs::read_to_string(format!("/proc/{}/oom_score_adj", prover.id()));
    drop(proofs);
    assert!(prover.wait().unwrap().success());
    assert_eq!(adjustment.unwrap(), "1000\n");
}
