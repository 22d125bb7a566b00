//! The reference protocol, against the values that its original implementation computes.

use std::path::Path;
use std::sync::LazyLock;

use proptest::prelude::*;
use rigboot_formats::text::TextFile;
use rigboot_formats::{Hash, Hex};
use rigboot_proofs::pog::table::GpuTable;
use serde_json::{Value, json};

use super::matrices;
use super::merkle::{self, sha256};
use super::responses::{self, Response};
use super::text::{BenchmarkLine, ComputeOutput, Seeds, parse_challenges};
use super::verifier::{self, RecordedRun, RunVerdict};

fn vectors(key: &str) -> Value {
    static ALL: LazyLock<Value> = LazyLock::new(|| {
        serde_json::from_str(include_str!("../../tests/data/reference.json")).unwrap()
    });
    ALL[key].clone()
}

fn cases(list: &Value) -> Vec<Value> {
    Some(list.as_array().unwrap().clone()).filter(|cases| !cases.is_empty()).unwrap()
}

fn read<T: serde::de::DeserializeOwned>(value: &Value) -> T {
    serde_json::from_value(value.clone()).unwrap()
}

/// Seeds, NaN and infinity are written as text.
fn number<T: std::str::FromStr<Err: std::fmt::Debug>>(value: &Value) -> T {
    value.as_str().map_or(value.to_string(), String::from).parse().unwrap()
}

fn bytes(value: &Value) -> Vec<u8> {
    hex::decode(value.as_str().unwrap()).unwrap()
}

fn file(text: &str) -> TextFile {
    TextFile::decode(Path::new("t"), text.as_bytes()).unwrap()
}

#[test]
fn entries_and_sizes_match() {
    for case in cases(&vectors("xorshift32_one_round")) {
        assert_eq!(case["out"], matrices::xorshift(read(&case["in"])));
    }
    for case in cases(&vectors("prng_entries")) {
        let seed = number(&case["seed"]);
        let diagonal = read::<usize>(&case["i"]) + read::<usize>(&case["j"]);
        assert_eq!(case["state_after_10_rounds"], matrices::state(seed, diagonal));
        assert_eq!(
            bytes(&case["validator_f32_bits_hex"]),
            matrices::validator_entry(seed, diagonal).to_be_bytes()
        );
        if let Some(bits) = case.get("worker_f32_bits_hex") {
            assert_eq!(bytes(bits), matrices::worker_entry(seed, diagonal).to_be_bytes());
        }
    }
    for case in cases(&vectors("matrix_sizes")) {
        let vram = number(&case["vram_gb"]);
        let [fp16, fp32] = matrices::benchmark_sides(vram);
        assert_eq!(
            case,
            json!({"vram_gb": vram, "fp16_size": fp16, "fp32_size": fp32, "proof_n": matrices::proof_side(vram)})
        );
    }
    for case in cases(&vectors("vram_estimate")) {
        let free = number::<f64>(&case["simulated_free_gib"]) * f64::from(1 << 30);
        assert_eq!(case["printed_vram_gb"], format!("{:.2}", matrices::usable_vram(free as u64)));
    }
}

#[test]
fn trees_and_paths_match_but_for_an_index_past_the_end() {
    for case in cases(&vectors("merkle_trees")) {
        let rows = cases(&case["rows_hex"]);
        let count = read(&case["n"]);
        let nodes = merkle::tree(rows.iter().map(|row| sha256(&bytes(row))).collect());
        assert_eq!(
            (&case["nodes_leaves_first_hex"], &case["root_hex"]),
            (&json!(nodes), &json!(nodes.last()))
        );
        assert_eq!(
            case["proof_of_each_row_hex"],
            Value::from_iter((0..count).map(|row| json!(merkle::path(&nodes, count, row))))
        );
    }
    for case in cases(&vectors("merkle_proof_checks")) {
        let (index, count, path): (_, _, Vec<Hash>) =
            (read(&case["index"]), read(&case["total_leaves"]), read(&case["proof_hex"]));
        let valid = merkle::leads_to(
            read(&case["root_hex"]),
            &bytes(&case["row_hex"]),
            index,
            count,
            &path,
        );
        assert_eq!(valid, case["valid"] == true && index < count, "{case}");
    }
}

#[test]
fn tolerance_and_quorum_match() {
    for case in cases(&vectors("cell_tolerance")) {
        let seeds = [&case["seed_a"], &case["seed_b"]].map(number);
        let value =
            verifier::cell_value(seeds, read(&case["n"]), (read(&case["i"]), read(&case["j"])));
        assert_eq!(case["validator_value"], f64::from(value));
        assert_eq!(
            case["accepted"],
            verifier::is_close(number(&case["worker_value"]), value),
            "{case}"
        );
    }
    for case in cases(&vectors("quorum")) {
        let roots = read(&case["roots"]);
        assert_eq!(case["most_failed_gpus_still_accepted"], roots - verifier::quorum(roots));
    }
}

#[test]
fn output_parses_as_it_does_there_and_senseless_figures_are_refused() {
    for case in cases(&vectors("benchmark_lines")) {
        let Ok(line) = BenchmarkLine::parse(case["stdout"].as_str().unwrap()) else {
            assert_eq!(case["error"], "parse");
            continue;
        };
        let parsed = |key: &str| number::<f64>(&case["parsed"][key]).to_string();
        let keys = ["num_gpus", "vram", "size_fp16", "time_fp16", "size_fp32", "time_fp32"];
        let fields = [
            line.gpus as f64,
            line.vram_gb,
            line.fp16.0 as f64,
            line.fp16.1,
            line.fp32.0 as f64,
            line.fp32.1,
        ];
        assert_eq!(keys.map(parsed), fields.map(|field| field.to_string()));
        let sound = fields.iter().all(|field| field.is_finite() && *field > 0.0);
        assert_eq!(line.figures().is_ok(), sound, "{case}");
        if let Ok(figures) = line.figures() {
            assert_eq!(
                [&case["fp16_tflops"], &case["fp32_tflops"]],
                [figures[0], figures[1]].each_ref()
            );
            assert_eq!(
                case["identified"],
                GpuTable::default().identify(figures, "").unwrap().model
            );
        }
    }
    for case in cases(&vectors("compute_output_parsing")) {
        let parsed = ComputeOutput::parse(case["stdout"].as_str().unwrap())
            .map(|found| json!([found.roots, found.timings]));
        assert_eq!(
            parsed.ok(),
            case["error"].is_null().then(|| json!([case["roots"], case["timings"]]))
        );
    }
}

fn recorded_responses(gpu: usize) -> Vec<Response> {
    let case = &vectors("full_run_n32")["responses"][gpu];
    let response = |at| Response {
        cell: read(&case["indices"][at]),
        row: bytes(&case["rows_hex"][at]),
        path: read(&case["proofs_hex"][at]),
    };
    (0..cases(&case["indices"]).len()).map(response).collect()
}

/// Judges the recorded run, after an edit of its printed output and one of GPU 1's responses.
fn judge((from, to): (&str, &str), edit: fn(&mut Vec<Response>)) -> RunVerdict {
    let run = vectors("full_run_n32");
    let text = |key: &str| run[key].as_str().unwrap();
    let seeds = Seeds::parse(&file(text("seeds_file"))).unwrap();
    let recorded = RecordedRun {
        challenges: &parse_challenges(&file(text("challenge_file")), seeds.side).unwrap(),
        seeds: &seeds,
        benchmark: &BenchmarkLine::parse(&"2 0.0001 128 1.5 64 0.5".replace(from, to)).unwrap(),
        computed: &ComputeOutput::parse(&text("compute_stdout").replace(from, to)).unwrap(),
        seconds: 5.9,
    };
    let mut second = recorded_responses(1);
    edit(&mut second);
    recorded.judge(|gpu| {
        Ok(if gpu == 0 {
            bytes(&run["responses_gpu_0_npy_hex"])
        } else {
            responses::write(&second)
        })
    })
}

#[test]
fn a_recorded_run_passes_and_each_repairable_hole_is_closed() {
    assert_eq!(judge(("", ""), |_| {}).credited_gpus, 2);
    let refused = |verdict: RunVerdict, cause: &str| {
        assert!(verdict.credited_gpus == 0 && format!("{verdict:?}").contains(cause), "{verdict:?}")
    };
    refused(judge(("Timings:", "Root hashes: []\nTimings:"), |_| {}), "it lists 0 roots");
    refused(judge(("\"n\": 32", "\"n\": 1"), |_| {}), "did not use the side 32");
    refused(judge(("[[1, \"2c", "[[0, \"2c"), |_| {}), "it has 2 roots");
    refused(judge((" 1.5 ", " nan "), |_| {}), "NaN is no figure");
    refused(judge((" 64 0.5", " 64 0.4"), |_| {}), "it took 5.9 s of 5.80");
    refused(judge(("2 0.0001 ", "2 34.36 "), |_| {}), "calls for the side 20704");
    refused(judge(("", ""), |responses| responses[0].row.truncate(4)), "has 4 bytes, not 128");
    refused(judge(("", ""), |responses| responses[1].path.truncate(4)), "not what it committed to");
    refused(judge(("", ""), |responses| responses.truncate(1)), "other cells");
}

#[test]
fn a_hash_that_lost_its_last_zero_is_padded() {
    let case = vectors("honest_run_with_truncated_sibling");
    let given = Vec::from_iter(cases(&case["proof_hex"]).iter().map(bytes));
    let path = given
        .iter()
        .map(|hash| Hex(std::array::from_fn(|at| hash.get(at).copied().unwrap_or(0))))
        .collect();
    let mut file =
        responses::write(&[Response { cell: (6, 0), row: bytes(&case["row_hex"]), path }]);
    let short = given.iter().find(|hash| hash.len() == 31).unwrap();
    let at = file.windows(31).position(|window| window == short).unwrap();
    file[at - 4] = 31;
    file.remove(at + 31);
    let Response { row, path, .. } = responses::read(&file).unwrap().remove(0);
    assert!(merkle::leads_to(read(&case["root_hex"]), &row, 6, 8, &path));
}

#[test]
fn a_pickle_that_would_run_code_is_refused() {
    let file =
        [responses::npy_header("|O", "()"), b"cos\nsystem\nX\x02\x00\x00\x00id\x85R.".to_vec()]
            .concat();
    assert_eq!(responses::read(&file).unwrap_err().to_string(), "it would call os.system");
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: prop::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn whatever_a_mangled_file_yields_survives_writing(edits: [(prop::sample::Index, u8); 2]) {
        let mut file = bytes(&vectors("full_run_n32")["responses_gpu_0_npy_hex"]);
        prop_assert_eq!(responses::read(&file).unwrap(), recorded_responses(0));
        for (at, byte) in edits {
            *at.get_mut(&mut file) = byte;
        }
        if let Ok(found) = responses::read(&file) {
            prop_assert_eq!(responses::read(&responses::write(&found)).unwrap(), found);
        }
    }

    #[test]
    fn every_refusal_of_text_names_its_file(text in "([0-9é,;:{ -]{0,8}\n){0,3}") {
        let file = file(&text);
        let errors = [Seeds::parse(&file).err(), parse_challenges(&file, 50).err()];
        for error in errors.into_iter().flatten() {
            prop_assert!(error.to_string().starts_with("t:"));
        }
    }
}
