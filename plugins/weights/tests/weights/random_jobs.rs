//! Tests random layouts against a reference that works on one element at a time.

use std::collections::BTreeMap;

use fastrand::Rng;
use rigboot_weights::convert::convert;
use rigboot_weights::layout::{Inventory, TensorLayout};
use rigboot_weights::schedule::{Links, assign};
use rigboot_weights::tensor::{Dtype, Tensor};

use crate::simulation::{PATHS, RankTensors, model, simulate};
use crate::{parse_layout, tensor};

const FLOATS: [Dtype; 3] = [Dtype::F32, Dtype::Bf16, Dtype::F16];

/// An array as a map from coordinates to elements. The map's order is row-major.
#[derive(Clone)]
struct Array {
    shape: Vec<u64>,
    elements: BTreeMap<Vec<u64>, f32>,
}

fn encode(dtype: Dtype, scale: f32, value: f32) -> Vec<u8> {
    let mut bytes = vec![0; dtype.bytes() as usize];
    match dtype {
        Dtype::I64 => bytes.copy_from_slice(&i64::from(value.to_bits()).to_le_bytes()),
        _ => convert(Dtype::F32, &value.to_le_bytes(), dtype, scale, &mut bytes),
    }
    bytes
}

impl Array {
    /// Makes an array whose values are exact in all three float types.
    fn random(random: &mut Rng, shape: &[u64]) -> Self {
        let places = shape.iter().fold(vec![Vec::new()], |places, &size| {
            let longer =
                |place: &Vec<u64>| Vec::from_iter((0..size).map(|at| [&place[..], &[at]].concat()));
            places.iter().flat_map(longer).collect()
        });
        let value = |place| (place, random.i32(-255..256) as f32 / (1 << random.u8(..8)) as f32);
        Self { shape: shape.into(), elements: places.into_iter().map(value).collect() }
    }

    fn narrow(&self, dimension: usize, start: u64, end: u64) -> Self {
        let mut part = Self { shape: self.shape.clone(), elements: BTreeMap::new() };
        part.shape[dimension] = end - start;
        for (mut place, value) in self.elements.clone() {
            if (start..end).contains(&place[dimension]) {
                place[dimension] -= start;
                part.elements.insert(place, value);
            }
        }
        part
    }

    fn join(mut self, other: Self, dimension: usize) -> Self {
        for (mut place, value) in other.elements {
            place[dimension] += self.shape[dimension];
            self.elements.insert(place, value);
        }
        self.shape[dimension] += other.shape[dimension];
        self
    }

    fn add_to(
        &self,
        rank_tensors: &mut RankTensors,
        name: &str,
        dtype: Dtype,
        placement: &TensorLayout,
    ) {
        let tensor = Tensor { name: name.into(), dtype, shape: self.shape.clone() };
        let block_of = |place: &Vec<u64>| {
            let mut block = place.clone();
            let edges = placement.block().into_iter().rev();
            block.iter_mut().rev().zip(edges).for_each(|(at, edge)| *at /= edge);
            block
        };
        let mut scales = BTreeMap::new();
        for (place, value) in &self.elements {
            let scale = scales.entry(block_of(place)).or_insert(1e-12f32 / 448.0);
            *scale = scale.max(value.abs() / 448.0);
        }
        if dtype == Dtype::F8E4M3 {
            rank_tensors
                .inventory
                .tensors
                .push((tensor.scales(placement.block()), placement.clone()));
            rank_tensors
                .values
                .push(scales.values().flat_map(|scale| scale.to_le_bytes()).collect());
        }
        let bytes = |(place, value): (_, &f32)| encode(dtype, scales[&block_of(place)], *value);
        rank_tensors.values.push(self.elements.iter().flat_map(bytes).collect());
        rank_tensors.inventory.tensors.push((tensor, placement.clone()));
    }
}

/// Chooses some of the ranks, a layout for a tensor on them, and so the number of shards.
fn spread(random: &mut Rng, ranks: usize, dimensions: usize) -> (Vec<usize>, TensorLayout, usize) {
    let sure = random.usize(..ranks);
    let is_on_all = random.bool();
    let holders = Vec::from_iter((0..ranks).filter(|&at| is_on_all || at == sure || random.bool()));
    let shard = random.choice(0..dimensions).filter(|_| random.u8(..4) > 0);
    let divisors = Vec::from_iter((1..=holders.len()).filter(|n| holders.len() % n == 0));
    let shards = shard.and(random.choice(divisors)).filter(|_| random.bool());
    let count = shard.map_or(1, |_| shards.unwrap_or(holders.len()));
    (holders, TensorLayout { shard, shards, ..Default::default() }, count)
}

fn uneven_cuts(random: &mut Rng, length: u64, shards: usize) -> Vec<u64> {
    let mut cuts = Vec::from_iter((1..shards).map(|_| random.u64(..=length)).chain([0, length]));
    cuts.sort_unstable();
    cuts
}

fn add_random_tensor(
    random: &mut Rng,
    name: &str,
    senders: &mut [RankTensors],
    receivers: &mut [RankTensors],
) {
    let size = |random: &mut Rng| if random.u8(..40) == 0 { 0 } else { random.u64(1..8) };
    let mut shape = Vec::from_iter((0..random.usize(..5)).map(|_| size(random)));
    let joint = random.choice(0..shape.len()).filter(|_| random.bool());
    let is_integer = random.u8(..6) == 0;
    let (holders, mut placement, shards) = spread(random, receivers.len(), shape.len());
    let mut parts = Vec::new();
    for number in 0..joint.map_or(1, |_| random.usize(2..4)) {
        let part_name = joint.map_or(name.into(), |_| format!("{name}.{number}"));
        if let Some(dimension) = joint {
            shape[dimension] = size(random);
            placement.fuse.push(part_name.clone());
            placement.fuse_dim = dimension;
        }
        let whole = Array::random(random, &shape);
        let dtype = if is_integer { Dtype::I64 } else { random.choice(FLOATS).unwrap() };
        let (holders, placement, shards) = spread(random, senders.len(), shape.len());
        let cuts = uneven_cuts(random, placement.shard.map_or(0, |at| shape[at]), shards);
        for (shard, rank) in (0..shards).cycle().zip(holders) {
            let own = placement.shard.map(|at| whole.narrow(at, cuts[shard], cuts[shard + 1]));
            own.as_ref().unwrap_or(&whole).add_to(
                &mut senders[rank],
                &part_name,
                dtype,
                &placement,
            );
        }
        parts.push(whole);
    }

    let types = [FLOATS[random.usize(..3)], Dtype::F8E4M3];
    let dtype = if is_integer { Dtype::I64 } else { random.choice(types).unwrap() };
    placement.block = Some([random.u64(1..5), random.u64(1..5)]);
    let cuts = uneven_cuts(random, placement.shard.map_or(0, |at| shape[at]), shards);
    let is_cut_by_part = joint.is_some() && joint == placement.shard;
    if is_cut_by_part && random.bool() {
        placement.shards = Some(shards);
        placement.sizes = Some((0..shards).map(|_| random.u32(1..4)).collect());
    }
    for (shard, rank) in (0..shards).cycle().zip(holders) {
        let own = parts.iter().map(|part| {
            let Some(dimension) = placement.shard else { return part.clone() };
            let cut = |at| match is_cut_by_part {
                true => placement.cut(part.shape[dimension], at, shards),
                false => cuts[at],
            };
            part.narrow(dimension, cut(shard), cut(shard + 1))
        });
        let own = own.reduce(|all, part| all.join(part, placement.fuse_dim)).unwrap();
        own.add_to(&mut receivers[rank], name, dtype, &placement);
    }
}

#[test]
fn every_byte_is_written_once_and_with_the_right_value() {
    for seed in 0..1500 {
        let mut random = Rng::with_seed(seed);
        let [mut senders, mut receivers] =
            [7, 5].map(|n| vec![RankTensors::default(); random.usize(1..n)]);
        for name in &["a", "b", "c"][..random.usize(1..4)] {
            add_random_tensor(&mut random, name, &mut senders, &mut receivers);
        }
        let (inventories, wanted): (Vec<_>, Vec<_>) = receivers
            .into_iter()
            .map(|rank_tensors| (rank_tensors.inventory, rank_tensors.values))
            .unzip();
        let batch_bytes = 8 << random.u8(..10);
        let path = PATHS[seed as usize % PATHS.len()];
        assert!(simulate(&senders, &inventories, batch_bytes, path) == wanted, "seed {seed}");
    }
}

#[test]
fn copies_go_to_whichever_links_the_shards_leave_idle() {
    let tensors = [tensor("fixed", "F32", &[1000, 100]), tensor("free", "F32", &[3001, 100])];
    let layout =
        parse_layout("[[tensors]]\nname = 'fixed'\nshard = 0\nsizes = [0, 1, 0, 0, 9]").unwrap();
    let share = |rank| layout.inventory(&layout.share(&tensors, rank, 5).unwrap());
    let receivers: [Inventory; 1] = [parse_layout("").unwrap().inventory(&tensors)];
    let model = model(&[0, 1, 2, 3, 4].map(share), &receivers).unwrap();
    let links = Links::named(["a", "a", "b", "c", "d"]);
    let loads = assign(&model, &links, 1, |_| {});
    assert_eq!(loads.receivers, [1_600_400]);
    for load in links.loads(&loads.senders) {
        assert!(load.abs_diff(400_100) < 4100, "{:?}", loads.senders);
    }
    assert!(loads.senders[0].abs_diff(loads.senders[1]) < 4100, "{:?}", loads.senders);
}
