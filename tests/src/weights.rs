//! Ranks of `rigboot-weights`, their files, and PyTorch.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use rigboot_lab::{Network, Process};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::{TIMEOUT, eventually, program, target_path};

pub const KEY: &str = "the key of this test's job";

/// Maps each tensor's name to its shape and its BF16 values.
pub type Tensors = BTreeMap<String, (Vec<usize>, Vec<u8>)>;

pub fn noise(seed: u64, shape: &[usize]) -> (Vec<usize>, Vec<u8>) {
    let mut bytes = vec![0; 2 * shape.iter().product::<usize>()];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    (shape.into(), bytes)
}

/// Returns the columns of a matrix that one of `ranks` gets, if they divide evenly.
pub fn columns((shape, bytes): &(Vec<usize>, Vec<u8>), rank: usize, ranks: usize) -> Vec<u8> {
    let width = 2 * shape[1] / ranks;
    bytes.chunks(2 * shape[1]).flat_map(|row| &row[rank * width..][..width]).copied().collect()
}

pub fn save(path: &Path, tensors: &Tensors) {
    let views = tensors.iter().map(|(name, (shape, bytes))| {
        (name, TensorView::new(Dtype::BF16, shape.clone(), bytes).unwrap())
    });
    std::fs::write(path, safetensors::serialize(views, None).unwrap()).unwrap();
}

pub fn load(path: &Path) -> Tensors {
    let bytes = std::fs::read(path).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
    let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
    tensors
        .into_iter()
        .map(|(name, view)| (name, (view.shape().into(), view.data().into())))
        .collect()
}

/// Runs `rigboot-weights` in `directory`, with the log `name`.log. `line` is split at spaces.
pub fn start(network: &Network, directory: &Path, name: &str, line: &str) -> Process {
    start_with_umask(network, directory, name, line, 0o022)
}

pub fn start_with_umask(
    network: &Network,
    directory: &Path,
    name: &str,
    line: &str,
    umask: u32,
) -> Process {
    let mut command = network.command("sh");
    command.args(["-c", &format!(r#"umask {umask:o}; exec "$0" "$@""#)]);
    command.arg(program("rigboot-weights"));
    command.current_dir(directory).env("RIGBOOT_WEIGHTS_KEY", KEY).args(line.split_whitespace());
    Process::start(&mut command, &directory.join(format!("{name}.log"))).unwrap()
}

/// Waits for the process to end. Returns its exit status and all that it printed.
pub fn outcome(process: &mut Process) -> (Option<i32>, String) {
    let ended = eventually(TIMEOUT, || process.require_running().err());
    assert!(ended.is_some(), "it does not end; {}", process.tail());
    (process.stop().unwrap().code(), process.log())
}

#[track_caller]
pub fn wait_for(process: &mut Process, text: &str) {
    let said = eventually(TIMEOUT, || {
        let running = process.require_running();
        let found = process.log().contains(text).then_some(());
        found.or_else(|| running.map(|()| None).unwrap())
    });
    assert!(said.is_some(), "it never said {text:?}; {}", process.tail());
}

/// Returns a program from the environment that has PyTorch.
pub fn with_pytorch(name: &str) -> PathBuf {
    let path = target_path("pytorch/bin").join(name);
    assert!(path.exists(), "{} is missing; run scripts/install-missing pytorch", path.display());
    path
}
