//! Compares our conversions with PyTorch's, which `data/make_vectors.py` wrote.

use std::path::Path;

use rigboot_weights::checkpoint::Checkpoint;
use rigboot_weights::convert::convert;
use rigboot_weights::tensor::Dtype;

use crate::simulation::{PATHS, RankTensors, simulate};
use crate::{parse_layout, tensor};

const FLOATS: [Dtype; 3] = [Dtype::F32, Dtype::Bf16, Dtype::F16];

fn vector(name: &str) -> Vec<u8> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/pytorch.safetensors");
    let file = Checkpoint::read(&path).unwrap();
    file.values()[file.tensors.iter().position(|tensor| tensor.name == name).unwrap()].into()
}

/// Returns each value's bits, or `None` for a NaN, whose bits differ between PyTorch's own code
/// paths.
fn numbers(dtype: Dtype, bytes: &[u8]) -> Vec<Option<u32>> {
    let (magnitude, greatest) = match dtype {
        Dtype::F32 => (0x7fff_ffff, 0x7f80_0000),
        Dtype::Bf16 => (0x7fff, 0x7f80),
        Dtype::F16 => (0x7fff, 0x7c00),
        _ => (0x7f, 0x7e),
    };
    let bits = |bytes: &[u8]| bytes.iter().rfold(0, |bits, &byte| bits << 8 | u32::from(byte));
    let values = bytes.chunks(dtype.bytes() as usize).map(bits);
    values.map(|bits| (bits & magnitude <= greatest).then_some(bits)).collect()
}

#[test]
fn ties_subnormals_and_overflows_round_as_in_pytorch() {
    for from in FLOATS {
        for to in FLOATS.into_iter().chain([Dtype::F8E4M3]) {
            let wanted = vector(&format!("{from} as {to}"));
            let mut got = vec![0; wanted.len()];
            convert(from, &vector(&format!("{from} as {from}")), to, 1.0, &mut got);
            assert!(wanted.len() > 1500);
            assert_eq!(numbers(to, &got), numbers(to, &wanted), "{from} as {to}");
        }
    }
}

#[test]
fn blocks_that_lie_across_senders_get_pytorchs_scales() {
    let sending = parse_layout("[[tensors]]\nname = 'w'\nshard = 0").unwrap();
    let receiving =
        parse_layout("dtype = 'F8_E4M3'\n[[tensors]]\nname = 'w'\nblock = [4, 16]").unwrap();
    for dtype in FLOATS.map(|dtype| dtype.to_string()) {
        let matrix = vector(&format!("{dtype} matrix"));
        let senders = Vec::from_iter(matrix.chunks(matrix.len() / 2).map(|half| RankTensors {
            inventory: sending.inventory(&[tensor("w", &dtype, &[5, 40])]),
            values: vec![half.into()],
        }));
        let held = receiving.share(&[tensor("w", &dtype, &[10, 40])], 0, 1).unwrap();
        assert_eq!(
            held,
            [tensor("w_scale_inv", "F32", &[3, 3]), tensor("w", "F8_E4M3", &[10, 40])]
        );
        assert_eq!(
            simulate(&senders, &[receiving.inventory(&held)], 100, PATHS[0]),
            [["scales", "quantised"].map(|what| vector(&format!("{dtype} {what}")))]
        );
    }
}
