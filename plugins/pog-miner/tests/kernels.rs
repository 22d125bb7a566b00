//! The GPU kernels' sources: that the embedded code comes from them, and what they compute.

#![allow(clippy::unwrap_used)]

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::path::Path;
use std::process::Command;

use rigboot_formats::Hash;
use rigboot_formats::command::output_of;
use serde_json::Value;

fn hashes(directory: &Path) -> BTreeMap<OsString, Hash> {
    let entries = fs::read_dir(directory).unwrap().map(Result::unwrap);
    entries.map(|entry| (entry.file_name(), Hash::of(&fs::read(entry.path()).unwrap()))).collect()
}

#[test]
#[ignore = "needs root and a network, to install the pinned compilers; make test runs it"]
fn the_embedded_code_is_what_the_sources_compile_to() {
    let fresh = tempfile::tempdir().unwrap();
    output_of(Command::new("../../scripts/build-kernels").arg(fresh.path())).unwrap();
    assert_eq!(
        hashes(fresh.path()),
        hashes(Path::new("kernels/built")),
        "run scripts/build-kernels"
    );
}

/// Compiles the CUDA sources for the host, and runs them once for each list of arguments.
fn on_host(defines: &[&str], runs: &[Vec<&str>]) -> Vec<String> {
    let directory = tempfile::tempdir().unwrap();
    let program = directory.path().join("kernels");
    let options = [
        "-std=c++20",
        "-O2",
        "-fno-strict-aliasing",
        "-pthread",
        "-Ikernels",
        "tests/host/main.cpp",
        "-o",
    ];
    output_of(Command::new("c++").args(defines).args(options).arg(&program))
        .expect("this test needs a C++20 compiler, such as Debian's g++");
    let printed: String =
        runs.iter().map(|words| output_of(Command::new(&program).args(words)).unwrap()).collect();
    printed.lines().map(String::from).collect()
}

#[test]
fn the_cuda_functions_for_generating_hashing_and_walking_match_the_vectors() {
    let vectors: Value = serde_json::from_str(include_str!("data/vectors.json")).unwrap();
    let text = |pointer: &str| vectors.pointer(pointer).unwrap().as_str().unwrap();
    assert_eq!(vectors["compute"][0]["N"], 256);
    let product =
        ["A", "B", "leaf", "node"].map(|label| text(&format!("/compute/0/keys_hex/{label}")));
    let memory = [
        "keys_hex/vram fill",
        "epochs/0/epoch_key_hex",
        "keys_hex/vram leaf",
        "keys_hex/vram node",
    ]
    .map(|path| text(&format!("/vram/{path}")));
    let cells = (vectors["vram"]["M_bytes"].as_u64().unwrap() / 64).to_string();
    let runs =
        [[&["product"], &product[..]].concat(), [&["memory"], &memory[..], &[&cells]].concat()];
    assert_eq!(
        on_host(&["-D__CUDA_ARCH__=800"], &runs),
        ["/compute/0/root_hex", "/vram/block0_hex", "/vram/epochs/0/root_hex"].map(text)
    );
}

#[test]
#[ignore = "is slow: it compiles the kernels twice, and emulates them with 256 threads; make test runs it"]
fn the_cuda_multiplications_are_exact_with_their_instructions_emulated() {
    for generation in ["-D__CUDA_ARCH__=750", "-D__CUDA_ARCH__=800"] {
        assert_eq!(
            on_host(&[generation, "-DCHUNKS=5u"], &[vec!["multiply"]]),
            ["int8 0", "fp16 0", "dp4a 0", "fp32 0"]
        );
    }
}
