//! Tests the comparison of tensors that several senders hold.

use anyhow::Result;

use crate::simulation::{RankTensors, compare_copies, model};
use crate::{assert_refused, parse_layout, tensor};

/// Each sender holds `same`, `ignored`, which differs everywhere and which no receiver takes, and
/// one of `values` as `w`.
fn compare(layout: &str, values: &[[u8; 2]], received_length: u64) -> Result<()> {
    let tensors = ["ignored", "same", "w"].map(|name| tensor(name, "U8", &[2]));
    let inventory = parse_layout(layout)?.inventory(&tensors);
    let senders = Vec::from_iter((0..).zip(values).map(|(rank, w)| RankTensors {
        inventory: inventory.clone(),
        values: vec![vec![rank; 2], vec![9; 2], w.to_vec()],
    }));
    let taken = [tensor("same", "U8", &[2]), tensor("w", "U8", &[received_length])];
    let model = model(&vec![inventory; values.len()], &[parse_layout("")?.inventory(&taken)])?;
    compare_copies(&model, &senders)
}

#[test]
fn whole_copies_that_differ_are_refused_by_name() {
    compare("", &[[1, 2]; 3], 2).unwrap();
    assert_refused(
        compare("", &[[1, 2], [1, 2], [1, 3]], 2),
        "tensor \"w\": sender 0 and sender 2 should hold the same values, but they differ; \
         if they hold shards of it, give it a rule with `shard`",
    );
}

#[test]
fn a_shard_is_compared_only_with_its_own_copies() {
    let layout = "[[tensors]]\nname = 'w'\nshard = 0\nshards = 2";
    compare(layout, &[[1, 2], [3, 4], [1, 2], [3, 4]], 4).unwrap();
    assert_refused(
        compare(layout, &[[1, 2], [3, 4], [1, 2], [4, 3]], 4),
        "tensor \"w\": sender 1 and sender 3 should hold the same values, but they differ; \
         check `shards`",
    );
}
