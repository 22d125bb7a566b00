//! The commands of `rigboot-pos`.

use std::io::Read;
use std::process::{Command, Stdio};

use rigboot_formats::command::output_of;
use rigboot_tests::chia::SEED;
use rigboot_tests::pos::{prove, run, verify};
use rigboot_tests::{Data, assert_contains, failure_of, program};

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
        unshare.arg(program("rigboot-pos")).args([SEED, k]);
        unshare
    };
    assert_contains(&output_of(&mut prove_at("16")).unwrap(), "proof");
    let refusal = failure_of(&mut prove_at("24"));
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
