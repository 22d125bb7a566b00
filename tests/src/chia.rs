//! Chia's own plotter, prover and verifier, from the `chiapos` wheel. They run at K = 20.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use rigboot_formats::Hex;
use rigboot_formats::command::output_of;

use crate::target_path;

const REQUIREMENT: &str = "chiapos==2.0.12";
/// Chia puts a 1 before the first 31 bytes of its plot ID, and takes that as the seed.
pub const SEED: &str = "01c0ffee0405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f";

/// Installs the wheel under `target/`, unless an earlier run has done so.
fn installed() -> &'static Path {
    static DIRECTORY: OnceLock<PathBuf> = OnceLock::new();
    DIRECTORY.get_or_init(|| {
        let directory = target_path("test-chiapos");
        if !directory.exists() {
            let mut pip = Command::new("python3");
            let draft = directory.with_extension("draft");
            pip.args(["-m", "pip", "install", "--upgrade", "--only-binary=:all:", REQUIREMENT]);
            output_of(pip.arg("--target").arg(&draft)).unwrap();
            std::fs::rename(draft, &directory).unwrap();
        }
        directory
    })
}

/// Prints the value of `expression`, a line for each item.
fn evaluate(directory: &Path, expression: &str) -> String {
    let plot_id = format!("bytes.fromhex('{}00')", &SEED[2..]);
    let line = format!(
        "from chiapos import *; print(*{}, sep='\\n')",
        expression.replace("PLOT_ID", &plot_id)
    );
    let mut python = Command::new("python3");
    output_of(python.current_dir(directory).env("PYTHONPATH", installed()).args(["-c", &line]))
        .unwrap()
}

fn challenge(index: u32) -> String {
    let mut bytes = [0; 32];
    bytes[..4].copy_from_slice(&(index << 12).to_be_bytes());
    format!("bytes.fromhex('{}')", Hex(bytes))
}

/// Writes the plot of [`SEED`] on one thread. Returns the seconds of phase 1, which builds the
/// tables.
pub fn plot(directory: &Path) -> f64 {
    let arguments = "'.', '.', '.', 'chia.plot', 20, b'0', PLOT_ID, 300, 32, 8192, 1, False";
    let log = evaluate(directory, &format!("[DiskPlotter().create_plot_disk({arguments})]"));
    let (_, rest) = log.split_once("Time for phase 1 = ").unwrap();
    rest.split_once(' ').unwrap().0.parse().unwrap()
}

/// Returns from that plot a proof for each index below `end` that has one.
pub fn proofs(directory: &Path, end: u32) -> Vec<(u32, String)> {
    let challenges = Vec::from_iter((0..end).map(challenge)).join(", ");
    let expression = format!(
        "(f'{{i}} {{p.get_full_proof(c, 0, False).hex()}}' for p in [DiskProver('chia.plot')] \
         for i, c in enumerate([{challenges}]) if p.get_qualities_for_challenge(c))"
    );
    let pair = |line: &str| {
        line.split_once(' ').map(|(index, proof)| (index.parse().unwrap(), proof.into()))
    };
    evaluate(directory, &expression).lines().filter_map(pair).collect()
}

/// Returns how many of these proofs for [`SEED`] Chia's verifier accepts.
pub fn accepted(proofs: &[(u32, String)]) -> usize {
    let case = |(index, proof): &(u32, String)| format!("({}, '{proof}')", challenge(*index));
    let cases = Vec::from_iter(proofs.iter().map(case)).join(", ");
    let expression = format!(
        "(Verifier().validate_proof(PLOT_ID, 20, c, bytes.fromhex(p)) is not None for c, p in [{cases}])"
    );
    evaluate(Path::new("/"), &expression).matches("True").count()
}
