//! Tests layout files, and what is refused at planning.

use anyhow::Result;
use rigboot_weights::tensor::Tensor;

use crate::simulation::model;
use crate::{assert_refused, mangled, parse_layout, tensor};

const RULES: &str = "format = 1
dtype = 'BF16'
[[tensors]]
name = 'h.*.qkv.*'
fuse = ['h.*.q.*', 'h.*.k.*', 'h.*.v.*']
shard = 0
[[tensors]]
name = '*.up'
shard = 1
sizes = [3, 1]
dtype = 'F8_E4M3'
block = [2, 2]
";

fn small_model() -> [Tensor; 5] {
    [
        tensor("h.1.q.weight", "F32", &[10, 3]),
        tensor("h.1.k.weight", "F32", &[5, 3]),
        tensor("h.1.v.weight", "F32", &[5, 3]),
        tensor("h.1.up", "F16", &[3, 8]),
        tensor("step", "I64", &[]),
    ]
}

#[test]
fn a_layout_gives_each_rank_its_share_however_the_file_was_saved() {
    let saved = format!("\u{feff}{}", RULES.replace('\n', "\r\n\r\n"));
    for text in [RULES, &saved] {
        assert_eq!(
            parse_layout(text).unwrap().share(&small_model(), 3, 4).unwrap(),
            [
                tensor("h.1.qkv.weight", "BF16", &[1, 3]),
                tensor("h.1.up_scale_inv", "F32", &[2, 1]),
                tensor("h.1.up", "F8_E4M3", &[3, 2]),
                tensor("step", "I64", &[]),
            ]
        );
    }
}

#[test]
fn a_receivers_tensors_must_have_the_types_that_its_layout_names() {
    let layout = parse_layout(RULES).unwrap();
    let model = small_model();
    let mut held = layout.share(&model, 0, 2).unwrap();
    layout.check_types(&held, &model).unwrap();
    held[0].dtype = model[0].dtype;
    let wanted = "tensor \"h.1.qkv.weight\" is F32, and the layout says BF16";
    assert_refused(layout.check_types(&held, &model), wanted);
}

#[test]
fn a_faulty_layout_is_refused_with_its_line() {
    for (rest, wanted) in [
        ("shrad = 0", "layout.toml:4: unknown key `shrad`; did you mean `shard`?"),
        ("shards = 2", "layout.toml:2: `shards` and `sizes` need `shard`"),
        ("shard = 0\nshards = 0", "at least one shard"),
        ("shard = 0\nsizes = [0, 0]", "must not all be 0"),
        ("shard = 0\nshards = 3\nsizes = [1]", "a number for each shard"),
        ("fuse = ['q*']", "as many * as \"w\""),
        ("dtype = 'I8'", "layout.toml:4: nothing converts to I8"),
        ("block = [0, 1]", "between 1 and"),
    ] {
        assert_refused(parse_layout(&format!("\n[[tensors]]\nname = 'w'\n{rest}")), wanted);
    }
    assert_refused(parse_layout("format = 2"), "layout.toml:1: this is format 2");
    assert_refused(parse_layout(RULES).unwrap().check_for_senders(), "belong in the receivers'");
}

#[test]
fn a_damaged_layout_is_refused_or_plans_a_whole_job() {
    let mut random = fastrand::Rng::with_seed(1);
    let whole = small_model();
    let mut planned = 0;
    let senders = [parse_layout("").unwrap().inventory(&whole)];
    for _ in 0..3000 {
        let text = String::from_utf8_lossy(&mangled(&mut random, RULES.as_bytes())).into_owned();
        match parse_layout(&text) {
            Err(error) => assert!(error.to_string().starts_with("layout.toml:"), "{error}"),
            Ok(layout) => {
                let share = |rank| Ok(layout.inventory(&layout.share(&whole, rank, 2)?));
                let receivers = Result::<Vec<_>>::from_iter([0, 1].map(share));
                planned += receivers.and_then(|all| model(&senders, &all)).is_ok() as u32;
            }
        }
    }
    assert!(planned > 20, "{planned}");
}

/// Each side is given as the lines of its one rule, if any, and one tensor for each rank.
fn plan(senders: (&str, &[Tensor]), receivers: (&str, &[Tensor])) -> Result<()> {
    let side = |(rule, tensors): (&str, &[Tensor])| {
        let text = if rule.is_empty() { String::new() } else { format!("[[tensors]]\n{rule}") };
        let layout = parse_layout(&text).unwrap();
        Vec::from_iter(tensors.chunks(1).map(|tensor| layout.inventory(tensor)))
    };
    model(&side(senders), &side(receivers)).map(drop)
}

#[test]
fn layouts_that_disagree_are_refused_by_tensor() {
    let w = |shape: &[u64]| tensor("w", "F32", shape);
    let rows = "name = 'w'\nshard = 0";
    let whole = [w(&[4, 6])];
    plan((rows, &[w(&[1, 6]), w(&[3, 6])]), ("", &whole)).unwrap();
    for (rule, senders, wanted) in [
        (
            "",
            vec![w(&[1, 6]), w(&[3, 6])],
            "sender 0 has it as F32 [1, 6], and sender 1 as F32 [3, 6]",
        ),
        (
            "",
            vec![w(&[4, 6]), tensor("w", "F16", &[4, 6])],
            "sender 0 has it as F32 [4, 6], and sender 1 as F16",
        ),
        (
            "",
            vec![w(&[2, 6]), w(&[2, 6])],
            "the senders' shards make up [2, 6], and the receivers' [4, 6]",
        ),
        ("", vec![tensor("v", "F32", &[4, 6])], "no sender has it"),
        ("", vec![tensor("w", "I32", &[4, 6])], "senders have I32, which does not convert to F32"),
        ("name = 'w'\nshard = 2", vec![w(&[4, 6])], "its shape [4, 6] has no dimension 2"),
        (
            "name = 'w'\nshard = 0\nshards = 2",
            vec![w(&[2, 6]); 3],
            "2 shards do not go evenly on 3 ranks",
        ),
        (
            "name = 'w'\nshard = 0\nshards = 1",
            vec![w(&[4, 6]), w(&[3, 6])],
            "sender 0 and sender 1 should hold the same",
        ),
    ] {
        assert_refused(plan((rule, &senders), ("", &whole)), &format!("tensor \"w\": {wanted}"));
    }
    for (rule, receivers, wanted) in [
        ("", vec![tensor("w", "F8_E4M3", &[4, 6])], "receiver 0 needs \"w_scale_inv\", F32 [1, 1]"),
        ("name = 'w'\nfuse = ['w', 'x']", vec![w(&[8, 6])], "no sender has its part \"x\""),
        (
            "name = 'w'\nfuse = ['w', 'w']\nshard = 0",
            vec![w(&[6, 6]), w(&[2, 6])],
            "receiver 0 has a length of 6, and its shares of the parts come to 4",
        ),
    ] {
        assert_refused(plan(("", &whole), (rule, &receivers)), &format!("tensor \"w\": {wanted}"));
    }
    let typo = "name = 'W'\nshard = 0";
    assert_refused(plan((typo, &whole), ("", &whole)), "senders falls to the rule \"W\"");
    assert_refused(plan(("", &whole), (typo, &whole)), "receivers falls to the rule \"W\"");
    assert_refused(plan(("", &[w(&[1 << 40, 1 << 40])]), ("", &whole)), "over 2^40 elements");
}
