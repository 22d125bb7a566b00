//! The reference values of `pog/1`, bit for bit.

#![allow(clippy::unwrap_used)]

use rigboot_formats::Hex;
use rigboot_pog_miner::cpu::{Cpu, kernel};
use rigboot_pog_miner::device::Device;
use rigboot_proofs::pog::task::{Cell, K, ProductTask, entries};
use rigboot_proofs::pog::vram::{self, MemoryTask};
use rigboot_proofs::tree::Tree;
use serde_json::{Value, json};

fn vectors() -> Value {
    serde_json::from_str(include_str!("data/vectors.json")).unwrap()
}

fn read<T: serde::de::DeserializeOwned>(value: &Value) -> T {
    serde_json::from_value(value.clone()).unwrap()
}

#[test]
fn products_commitments_and_openings_match() {
    let vectors = vectors();
    assert_eq!(vectors["K"], K);
    let cases: Vec<Value> = read(&vectors["compute"]);
    assert_eq!(cases.len(), 3);
    for (case, kernel) in cases
        .iter()
        .flat_map(|case| kernel::available().into_iter().map(move |(_, kernel)| (case, kernel)))
    {
        let task =
            ProductTask::new(&read(&vectors["seed_hex"]), read(&case["gpu"]), read(&case["N"]));
        let keys = json!({
            "A": Hex(task.a_key), "B": Hex(task.b_key), "leaf": Hex(task.leaf_key), "node": Hex(task.node_key),
        });
        assert_eq!(case["keys_hex"], keys);
        assert_eq!(case["A_row0_first8"], json!(entries(&task.a_key, 0)[..8]));
        assert_eq!(case["A_row255_last8"], json!(entries(&task.a_key, 255)[K - 8..]));
        assert_eq!(case["B_col1_first8"], json!(entries(&task.b_key, 1)[..8]));
        let last = task.size.get() as usize - 1;
        assert_eq!(case["leaf_count"], Cell { row: last, column: last }.leaf(task.size) + 1);

        let samples = task.samples(&read(&vectors["pick_hex"]));
        let first =
            samples[..8].iter().map(|&cell| json!([cell.row, cell.column, task.cell(cell)]));
        assert_eq!(case["first8_samples_i_j_cell"], Value::from_iter(first));
        assert_eq!(case["sample127_i_j"], json!([samples[127].row, samples[127].column]));

        let mut cpu = Cpu::with_kernel(kernel);
        let root = cpu.commit(&task).unwrap();
        assert_eq!(case["root_hex"], json!(root));
        let cells: Vec<Cell> = (read::<Vec<Value>>(&case["openings"]).iter())
            .map(|opening| Cell { row: read(&opening["i"]), column: read(&opening["j"]) })
            .collect();
        let opened = cpu.open(&cells).unwrap();
        let openings = cells.iter().zip(&opened.samples).map(|(&cell, opening)| {
            task.check(root, cell, opening).unwrap();
            json!({
                "i": cell.row, "j": cell.column, "cell": cell.value_in(&opening.tile),
                "leaf_index": cell.leaf(task.size), "tile_hex": opening.tile,
                "leaf_hex": task.leaf(&opening.tile), "path_hex": opening.path,
            })
        });
        assert_eq!(case["openings"], Value::from_iter(openings));
    }
}

#[test]
fn memory_cells_and_walks_match() {
    let vectors = vectors();
    let zero_block = vram::to_bytes(vram::block(&[0; 32], 0));
    assert_eq!(vectors["chacha8_block_zero_key_counter0_stream0_hex"], json!(zero_block));

    let case = &vectors["vram"];
    let task = MemoryTask::new(
        &read(&vectors["seed_hex"]),
        read(&case["gpu"]),
        read(&json!(read::<u64>(&case["M_bytes"]) >> 20)),
        read(&case["E"]),
    );
    let keys = json!({
        "vram fill": Hex(task.fill_key), "vram leaf": Hex(task.leaf_key), "vram node": Hex(task.node_key),
    });
    assert_eq!(case["keys_hex"], keys);
    assert_eq!(case["walks_per_epoch"], task.walks_per_epoch());
    let memory: Vec<_> = (0..task.cells()).map(|address| task.cell(address)).collect();
    assert_eq!(case["block0_hex"], json!(vram::to_bytes(memory[0])));
    assert_eq!(case["last_block_hex"], json!(vram::to_bytes(memory[memory.len() - 1])));

    let mut key = task.first_epoch_key(&read(&vectors["nonce_hex"]));
    let mut epochs = Vec::new();
    for expected in read::<Vec<Value>>(&case["epochs"]) {
        let mut addresses = Vec::new();
        let mut look_up = |address: u64| {
            addresses.push(address);
            memory[address as usize]
        };
        let states: Vec<_> =
            (0..task.walks_per_epoch()).map(|walk| task.walk(&key, walk, &mut look_up)).collect();
        let leaves: Vec<_> = states.iter().map(|&state| task.leaf(state)).collect();
        let tree = Tree::new(&task.node_key, leaves.clone()).unwrap();
        let epoch = json!({
            "epoch_key_hex": Hex(key), "walk0_addresses": addresses[..16],
            "walk0_final_state_hex": vram::to_bytes(states[0]), "root_hex": tree.root(),
        });
        assert_eq!(expected, epoch);
        key = MemoryTask::next_epoch_key(&key, tree.root());
        epochs.push((leaves, tree));
    }

    let samples = task.samples(&read(&vectors["pick_hex"]));
    assert_eq!(case["first8_samples_epoch_walk"], json!(samples[..8]));
    let (leaves, tree) = &epochs[samples[0].0];
    let walk = samples[0].1 as usize;
    assert_eq!(
        case["opening_of_sample0"],
        json!({"leaf_hex": leaves[walk], "path_hex": tree.path(walk)})
    );
}
