//! Tests safetensors files and their index.

use std::fs;

use rigboot_weights::checkpoint::{Checkpoint, contents, shapes, write_blank};

use crate::{assert_refused, mangled, tensor};

fn file(header: &str, data_bytes: usize) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &vec![7; data_bytes]].concat()
}

fn entry(name: &str, dtype: &str, length: u64, offsets: [u64; 2]) -> String {
    format!(r#""{name}":{{"dtype":"{dtype}","shape":[{length}],"data_offsets":{offsets:?}}}"#)
}

fn two_tensors(second: [u64; 2]) -> String {
    format!("{{{},{}}}", entry("a", "F32", 2, [0, 8]), entry("b", "F16", 2, second))
}

#[test]
fn a_cut_off_or_inconsistent_file_is_refused() {
    let good = file(&two_tensors([8, 12]), 12);
    assert_eq!(contents(&good).unwrap().len(), 2);
    for length in 0..good.len() {
        assert_refused(contents(&good[..length]), "it is cut off");
    }
    let alone = |dtype, length, end, data| {
        file(&format!("{{{}}}", entry("a", dtype, length, [0, end])), data)
    };
    for (bytes, wanted) in [
        (file(&two_tensors([8, 12]), 13), "it is too long"),
        (file(&two_tensors([4, 8]), 8), "invalid offset for tensor `b`"),
        (file(&two_tensors([12, 16]), 16), "invalid offset for tensor `b`"),
        (alone("F32", 3, 8, 8), "its header is faulty"),
        (alone("U8", u64::MAX, u64::MAX, 8), "its header is faulty"),
        (alone("F4", 2, 1, 1), "tensor \"a\": type \"F4\" is not one of"),
        (b"version https://git-lfs".to_vec(), "it is not a safetensors file"),
    ] {
        assert_refused(contents(&bytes), wanted);
    }
}

#[test]
fn the_tensors_of_any_file_that_is_accepted_lie_inside_it() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut accepted = 0;
    for _ in 0..20_000 {
        let bytes = mangled(&mut random, &file(&two_tensors([8, 12]), 12));
        for (tensor, range) in contents(&bytes).unwrap_or_default() {
            assert_eq!(bytes[range].len() as u64, tensor.bytes());
            accepted += 1;
        }
    }
    assert!(accepted > 100);
}

#[test]
fn an_index_must_agree_with_its_files() {
    let directory = tempfile::tempdir().unwrap();
    let path = |name: &str| directory.path().join(name);
    let tensors = [tensor("a", "U8", &[3]), tensor("b", "F32", &[2, 0]), tensor("c", "F64", &[])];
    let create = |name| fs::File::create(path(name)).unwrap();
    write_blank(&create("1.safetensors"), &tensors[..1]).unwrap();
    write_blank(&create("2.safetensors"), &tensors[1..]).unwrap();
    safetensors::SafeTensors::deserialize(&fs::read(path("2.safetensors")).unwrap()).unwrap();
    let read = |entries: &str| {
        let text =
            format!("\u{feff}{{\"weight_map\":\r\n{{{}}}}}\r\n", entries.replace('\'', "\""));
        fs::write(path("model.safetensors.index.json"), text).unwrap();
        Checkpoint::read(directory.path()).map(|checkpoint| checkpoint.tensors)
    };
    let two = "'a': '1.safetensors', 'b': '2.safetensors'";
    assert_eq!(read(&format!("{two}, 'c': '2.safetensors'")).unwrap(), tensors);
    assert_eq!(shapes(&path("model.safetensors.index.json")).unwrap(), tensors);
    assert_refused(read(two), "2.safetensors has tensor \"c\"");
    assert_refused(read(&format!("{two}, 'c': '1.safetensors'")), "has tensor \"c\"");
    assert_refused(
        read("'a': '1.safetensors', 'd': '1.safetensors'"),
        "\"d\", which 1.safetensors lacks",
    );
    assert_refused(read("'a': '3.safetensors'"), "3.safetensors: No such file");
    assert_refused(read("'a' '1'"), "model.safetensors.index.json:2: expected `:`");
}
