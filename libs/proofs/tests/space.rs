//! The proof-of-space verifier against known answers, and the odds that an honest node fails.

#![allow(clippy::unwrap_used)]

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rigboot_formats::Hex;
use rigboot_proofs::Seed;
use rigboot_proofs::pos::functions::{BUCKET_SPAN, Keystream, TableEntry, combine, matches};
use rigboot_proofs::pos::task::{Commitment, PlotTask, Plots, SAMPLES, required_percent};
use rigboot_proofs::pos::{K, Proof};
use serde_json::Value;

fn vectors() -> Value {
    serde_json::from_str(include_str!("data/space.json")).unwrap()
}

fn read<T: serde::de::DeserializeOwned>(value: &Value) -> T {
    serde_json::from_value(value.clone()).unwrap()
}

/// Returns the cases under `name` for both seeds, each with its seed.
fn cases(name: &str) -> Vec<(Seed, Value)> {
    let of_seed = |vectors: Value| {
        let seed = read(&vectors["seed"]);
        read::<Vec<Value>>(&vectors[name]).into_iter().map(move |case| (seed, case))
    };
    let cases =
        Vec::from_iter(read::<Vec<Value>>(&vectors()["seeds"]).into_iter().flat_map(of_seed));
    assert!(!cases.is_empty());
    cases
}

#[test]
fn the_functions_give_the_known_entries() {
    for case in read::<Vec<Value>>(&vectors()["matching"]) {
        assert_eq!(matches(read(&case["left_y"]), read(&case["right_y"])), case["match"], "{case}");
    }
    for (seed, case) in cases("f1") {
        assert_eq!(Keystream::new(&seed).entry(K::default(), read(&case[0])).y, case[1]);
    }
    for (_, case) in cases("fx") {
        let entry = |side: &str| {
            let digits = case[format!("{side}metadata_hex")].as_str().unwrap();
            let metadata = u128::from_str_radix(&format!("0{digits}"), 16).unwrap();
            TableEntry { y: read(&case[format!("{side}y")]), metadata }
        };
        let made = combine(K::default(), read(&case["table"]), entry("left_"), entry("right_"));
        assert_eq!(made, entry(""), "{case}");
    }
}

#[test]
fn valid_proofs_are_accepted_and_each_kind_of_invalid_one_is_refused_for_its_fault() {
    let verify = |seed, case: &Value| {
        read::<Proof>(&case["proof"]).verify(K::default(), &seed, read(&case["index"]))
    };
    for (seed, case) in cases("valid") {
        verify(seed, &case).unwrap();
    }
    for (seed, case) in cases("invalid") {
        let wanted = match case["fault"].as_str().unwrap() {
            "other index" | "index too large" => "it answers index",
            "swapped halves" | "unmatched halves" | "distant buckets" => "of table 6 is no match",
            _ => "of table 1 is no match",
        };
        let refusal = verify(seed, &case).unwrap_err().to_string();
        assert!(refusal.contains(wanted), "{}: {refusal}", case["fault"]);
    }
    let first = &vectors()["seeds"][0];
    let leaves = read::<Vec<u32>>(&first["first_valid_proof_xs"]).try_into().unwrap();
    assert_eq!(Proof::from_leaves(K::default(), &leaves), read(&first["valid"][0]["proof"]));
}

/// Returns the chance of fewer than `needed` successes in `tries`.
fn binomial_tail(tries: usize, chance: f64, needed: usize) -> f64 {
    let step = |log: &mut f64, successes: usize| {
        let ratio = (tries - successes) as f64 / (successes + 1) as f64 * chance / (1.0 - chance);
        Some(std::mem::replace(log, *log + ratio.ln()).exp())
    };
    (0..needed).scan(tries as f64 * (1.0 - chance).ln(), step).sum()
}

/// A table's size varies by its square root, and each later table doubles the deviation, so the
/// log of table 7's size is normal with a variance of 1365 / 2^K. The last bucket has no partner,
/// which lowers the mean. The worker's tests hold real plots to this model; here it is made worse
/// than they allow. At worst, all indices are asked of one plot.
#[test]
fn an_honest_node_fails_less_than_once_in_a_million_rounds() {
    for k in (15..=25).map(|k| K::try_from(k).unwrap()) {
        let mean = 63.0 * (1.0 - f64::from(BUCKET_SPAN) / f64::from(k.y_bits()).exp2()).ln() - 0.03;
        let deviation = 1.1 * (1365.0 / f64::from(k.indices())).sqrt();
        let asked = |count| Plots::about(k, count).indices_per_plot();
        let fewest = (1..=SAMPLES).map(|count| count * asked(count as u64)).min().unwrap();
        let failure_at = |step: i32| {
            let z = f64::from(step) / 20.0;
            let share = 1.0 - (-(mean + deviation * z).exp()).exp();
            let too_few =
                binomial_tail(fewest, share, (fewest * required_percent(k)).div_ceil(100));
            let one_is_empty = SAMPLES as f64 * binomial_tail(asked(SAMPLES as u64), share, 1);
            (too_few + one_is_empty) * (-z * z / 2.0).exp() / std::f64::consts::TAU.sqrt() / 20.0
        };
        let failure: f64 = (-160..=160).map(failure_at).sum();
        assert!(failure > 0.0 && failure < 2e-7, "{failure:e} at K = {k}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn any_leaves_come_back_from_their_text_and_prove_nothing(
        k in 15..=25_i64,
        leaves in any::<[u32; 64]>(),
    ) {
        let k = K::try_from(k).unwrap();
        let leaves = leaves.map(|x| x % k.indices());
        let proof: Proof = Proof::from_leaves(k, &leaves).to_string().parse().unwrap();
        prop_assert_eq!(proof.leaves(k).unwrap(), leaves);
        prop_assert!(proof.verify(k, &Seed::of(b""), 0).is_err());
    }

    #[test]
    fn any_text_is_refused_without_a_panic(text in "[0-9a-fA-Fgé -]{0,400}|[0-9a-f]{0,400}") {
        let verify = |proof: Proof| proof.verify(K::default(), &Seed::of(b""), 0);
        prop_assert!(text.parse().and_then(verify).is_err());
    }
}

/// The answers come from a second implementation, written from the manual.
#[test]
fn a_round_derives_what_the_protocol_defines() {
    let [seed, nonce, pick] = [1, 2, 3].map(|byte| Hex([byte; 32]));
    let task = PlotTask::new(&seed, 2, Plots::about(K::MIN, 40));
    assert_eq!(
        task.seed_of(7).to_string(),
        "010e9a271dff41e1a2c8bd9078a36c4ecdef39d5c18ee252f14fc6eaec6ff4e2"
    );
    assert_eq!(Vec::from_iter(task.indices(None, 7).take(3)), [16499, 30043, 4219]);
    assert_eq!(Vec::from_iter(task.indices(Some(&nonce), 7).take(3)), [26878, 24190, 29137]);
    let opened = task.samples(&pick);
    assert_eq!(
        Vec::from_iter((0..40).filter(|plot| !opened.contains(plot))),
        [0, 18, 20, 26, 31, 33, 34, 35]
    );
    let proofs = (0..40).map(|plot| vec![None, Some(format!("{plot:02x}").parse().unwrap())]);
    let root = Commitment::new(&task, proofs.collect()).unwrap().root();
    assert_eq!(
        root.to_string(),
        "2e8e6b98ad05442cdc8069508ef0f73336524d3743a1206586505ebf11b24d0b"
    );
}
