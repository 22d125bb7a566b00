//! The messages that the first release's nodes send and expect. Those nodes must boot from every
//! later head, so the samples never change. A message may only gain fields that have defaults.

#![allow(clippy::unwrap_used, reason = "a failure here is a failed test")]

use rigboot_delivery::peers::HashTree;
use rigboot_formats::kernel_args::KernelArgs;
use rigboot_formats::{peers, wire};
use rigboot_proofs::messages;
use rigboot_spool::runs;
use rigboot_tests::test_data;
use serde_json::Value;

fn samples(name: &str) -> String {
    std::fs::read_to_string(test_data(&format!("wire-1/{name}"))).unwrap()
}

fn read_and_write<T: serde::Serialize + serde::de::DeserializeOwned>(text: &str) -> Value {
    let message: T = serde_json::from_str(text).unwrap_or_else(|error| panic!("{error}: {text}"));
    serde_json::to_value(message).unwrap()
}

fn has_all_of(now: &Value, sample: &Value) -> bool {
    match (now, sample) {
        (Value::Object(now), Value::Object(sample)) => {
            sample.iter().all(|(key, field)| now.get(key).is_some_and(|own| has_all_of(own, field)))
        }
        (Value::Array(now), Value::Array(sample)) => {
            now.len() == sample.len() && now.iter().zip(sample).all(|(a, b)| has_all_of(a, b))
        }
        _ => now == sample,
    }
}

#[test]
fn every_message_is_still_read_and_written_whole() {
    for line in samples("messages.txt").lines() {
        let (kind, text) = line.split_once(' ').unwrap();
        let pass_through = match kind {
            "Refusal" => read_and_write::<wire::Refusal>,
            "Report" => read_and_write::<wire::BootReport>,
            "ReportReply" => read_and_write::<wire::ReportReply>,
            "Registration" => read_and_write::<wire::Registration>,
            "Welcome" => read_and_write::<wire::RegistrationReply>,
            "Settings" => read_and_write::<wire::NodeSettings>,
            "FromAgent" => read_and_write::<wire::FromAgent>,
            "ToAgent" => read_and_write::<wire::ToAgent>,
            "Progress" => read_and_write::<peers::FetchProgress>,
            "Direction" => read_and_write::<peers::ProgressReply>,
            "Holdings" => read_and_write::<peers::Holdings>,
            "ToWorker" => read_and_write::<messages::ToWorker>,
            "FromWorker" => read_and_write::<messages::FromWorker>,
            "Assignment" => read_and_write::<runs::Assignment>,
            "Offer" => read_and_write::<runs::ResultHeader>,
            _ => panic!("{kind} is no message"),
        };
        let now = pass_through(text);
        assert!(has_all_of(&now, &serde_json::from_str(text).unwrap()), "{line}\nis now {now}");
    }
}

#[test]
fn the_kernel_arguments_are_still_written() {
    let line = samples("kernel-arguments.txt");
    let now = line.parse::<KernelArgs>().unwrap().to_string();
    for word in line.split_whitespace() {
        assert!(now.split(' ').any(|own| own == word), "{word} is not in {now}");
    }
}

#[test]
fn a_tree_still_has_its_size_and_a_pair_of_hashes_for_each_further_32_kib() {
    for (size, pairs) in [(32_768_u64, 0), (32_769, 1), (65_537, 2)] {
        let (_, tree) = HashTree::encode(std::io::repeat(0), size).unwrap();
        assert_eq!(tree[..8], size.to_le_bytes()[..]);
        assert_eq!(tree.len(), 8 + 64 * pairs);
    }
}
