//! Whole plots, checked by the head's verifier.

#![allow(clippy::unwrap_used)]

use rigboot_pos_worker::plot::{Kernel, Plot};
use rigboot_pos_worker::plotter::Plotter;
use rigboot_proofs::Seed;
use rigboot_proofs::pos::K;
use rigboot_proofs::pos::functions::BUCKET_SPAN;
use serde_json::Value;

fn plotter(k: i64) -> Plotter {
    Plotter { k: k.try_into().unwrap(), kernel: Kernel::fastest(), threads: 2 }
}

fn seed_of(number: u32) -> Seed {
    Seed::of(&number.to_le_bytes())
}

fn answered(k: K, plot: &Plot) -> usize {
    (0..k.indices()).filter(|&index| plot.answers(index)).count()
}

/// Checks indices at both ends of the range, and spread over all of it.
fn assert_proofs_are_valid(k: i64) {
    let plotter = plotter(k);
    let k = plotter.k;
    let plot = plotter.build(&seed_of(0)).unwrap();
    let all = k.indices();
    let indices = (0..300).chain((0..all).step_by(all as usize / 400)).chain(all - 300..all);
    let verify = |index: u32| {
        plot.prove(index).map(|proof| proof.verify(k, &seed_of(0), index.into()).unwrap())
    };
    let found = indices.filter_map(verify).count();
    assert!(found > 300, "{found} proofs at K = {k}");
    assert!([all, all + 2, 1 << 26, u32::MAX].iter().all(|&index| plot.prove(index).is_none()));
}

#[test]
fn proofs_are_valid_from_k_15_to_22() {
    (15..=22).for_each(assert_proofs_are_valid);
}

#[test]
#[ignore = "takes 2 GB of RAM"]
fn proofs_are_valid_from_k_23_to_25() {
    (23..=25).for_each(assert_proofs_are_valid);
}

/// The vectors come from a builder with tighter bounds.
#[test]
fn the_known_seeds_answer_the_known_indices_and_more() {
    let vectors = include_str!("../../../libs/proofs/tests/data/space.json");
    let Value::Array(seeds) = &serde_json::from_str::<Value>(vectors).unwrap()["seeds"] else {
        panic!()
    };
    for known in seeds {
        let plot = plotter(20).build(&known["seed"].as_str().unwrap().parse().unwrap()).unwrap();
        let valid = known["valid"].as_array().unwrap().iter().map(|case| &case["index"]);
        for index in known["answered_below_100"].as_array().unwrap().iter().chain(valid) {
            assert!(plot.answers(index.as_u64().unwrap() as u32), "index {index}");
        }
        assert!(answered(K::default(), &plot) as u64 > known["answered"].as_u64().unwrap());
        assert_eq!(
            plot.prove(known["valid"][0]["index"].as_u64().unwrap() as u32).unwrap().to_string(),
            known["valid"][0]["proof"]
        );
    }
}

#[test]
fn neither_the_threads_nor_the_instructions_change_a_byte() {
    for k in [15, 18] {
        let build = |kernel, threads| Plotter { kernel, threads, ..plotter(k) }.build(&seed_of(1));
        let wanted = build(Kernel::SCALAR, 1).unwrap().fingerprint();
        for threads in [1, 2, 3, 7, 100] {
            assert_eq!(build(Kernel::fastest(), threads).unwrap().fingerprint(), wanted);
        }
    }
    let many = |threads, at_once| {
        let consume = |number, plot: Plot| (number, plot.fingerprint());
        Plotter { threads, ..plotter(15) }.build_all(7, at_once, seed_of, consume).unwrap()
    };
    let alone =
        (0..7).map(|number| (number, plotter(15).build(&seed_of(number)).unwrap().fingerprint()));
    let alone = Vec::from_iter(alone);
    assert!([many(1, 1), many(4, 9), many(5, 2), many(16, 16)].iter().all(|all| *all == alone));
}

/// The share of indices that a round requires rests on this model.
#[test]
#[ignore = "is slow: it builds over 400 plots; make test runs it"]
fn the_share_of_indices_with_a_proof_varies_as_the_model_says() {
    for (k, seeds) in [(15, 400), (20, 8)] {
        let plotter = plotter(k);
        let k = plotter.k;
        let share = |_, plot: Plot| answered(k, &plot) as f64 / f64::from(k.indices());
        let shares = plotter.build_all(seeds, 2, seed_of, share).unwrap();
        let mean_of = |each: &dyn Fn(f64) -> f64| {
            shares.iter().map(|&share| each(share)).sum::<f64>() / f64::from(seeds)
        };
        let log_size = |share: f64| (-(1.0 - share).ln()).ln();
        let model = 63.0 * (1.0 - f64::from(BUCKET_SPAN) / f64::from(k.y_bits()).exp2()).ln();
        let mean = mean_of(&log_size);
        let deviation = mean_of(&|share| (log_size(share) - mean).powi(2)).sqrt();
        assert!(mean > model - 0.03, "{mean} at K = {k}");
        if k == K::MIN {
            assert!(deviation < 1.1 * (1365.0 / f64::from(k.indices())).sqrt(), "{deviation}");
        } else {
            assert!(mean_of(&|share| share) >= 0.56);
        }
    }
}
