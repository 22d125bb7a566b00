//! Layouts: rules that say, by name, how the tensors of one side lie on its ranks.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use rigboot_formats::text::TextFile;
use rigboot_formats::version::V1;
use serde::{Deserialize, Serialize};

use crate::tensor::{Dtype, Tensor};

const DEFAULT_BLOCK: [u64; 2] = [128, 128];

#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Layout {
    #[serde(default, rename = "format")]
    _format: V1,
    /// The type for tensors whose rule names none.
    dtype: Option<Conversion>,
    #[serde(default)]
    tensors: Vec<Rule>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "Dtype")]
struct Conversion(Dtype);

impl TryFrom<Dtype> for Conversion {
    type Error = String;

    fn try_from(dtype: Dtype) -> Result<Self, String> {
        let refusal = || format!("nothing converts to {dtype}; choose F32, BF16, F16 or F8_E4M3");
        Dtype::F32.converts_to(dtype).then_some(Self(dtype)).ok_or_else(refusal)
    }
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
struct RawRule {
    name: String,
    shard: Option<usize>,
    shards: Option<usize>,
    sizes: Option<Vec<u32>>,
    #[serde(default)]
    fuse: Vec<String>,
    #[serde(default)]
    fuse_dim: usize,
    dtype: Option<Conversion>,
    block: Option<[u64; 2]>,
}

#[derive(Clone, Deserialize)]
#[serde(try_from = "RawRule")]
struct Rule {
    pattern: String,
    dtype: Option<Conversion>,
    /// The names in this `fuse` are still patterns.
    placement: TensorLayout,
}

impl TryFrom<RawRule> for Rule {
    type Error = anyhow::Error;

    fn try_from(raw: RawRule) -> Result<Self> {
        let RawRule { name, shard, shards, sizes, fuse, fuse_dim, dtype, block } = raw;
        let stars = |pattern: &str| pattern.matches('*').count();
        ensure!(
            fuse.iter().all(|part| stars(part) == stars(&name)),
            "each name in `fuse` must have as many * as {name:?}"
        );
        let shards = shards.or(sizes.as_ref().map(Vec::len));
        let placement = TensorLayout { shard, shards, sizes, fuse, fuse_dim, block };
        placement.check()?;
        Ok(Self { pattern: name, dtype, placement })
    }
}

/// What a layout says of one tensor. The default is a whole copy on each rank that has it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TensorLayout {
    pub shard: Option<usize>,
    pub shards: Option<usize>,
    pub sizes: Option<Vec<u32>>,
    pub fuse: Vec<String>,
    pub fuse_dim: usize,
    pub block: Option<[u64; 2]>,
}

impl TensorLayout {
    pub fn check(&self) -> Result<()> {
        ensure!(
            self.shard.is_some() || self.shards.is_none(),
            "`shards` and `sizes` need `shard`, the dimension to cut"
        );
        ensure!(self.shards != Some(0), "there must be at least one shard");
        if let Some(sizes) = &self.sizes {
            ensure!(self.shards == Some(sizes.len()), "`sizes` must have a number for each shard");
            ensure!(sizes.iter().any(|&size| size > 0), "`sizes` must not all be 0");
        }
        ensure!(
            self.block().iter().all(|edge| (1..=1 << 20).contains(edge)),
            "a block's edges must lie between 1 and 1048576"
        );
        Ok(())
    }

    pub fn block(&self) -> [u64; 2] {
        self.block.unwrap_or(DEFAULT_BLOCK)
    }

    /// Returns the number of different shards among this many ranks.
    pub fn shards_among(&self, ranks: usize) -> Result<usize> {
        let shards = if self.shard.is_some() { self.shards.unwrap_or(ranks) } else { 1 };
        ensure!(ranks.is_multiple_of(shards), "{shards} shards do not go evenly on {ranks} ranks");
        Ok(shards)
    }

    /// Returns where a shard begins in a dimension of this length: by `sizes`, or as `torch.chunk`
    /// cuts.
    pub fn cut(&self, length: u64, shard: usize, shards: usize) -> u64 {
        let Some(sizes) = &self.sizes else {
            return length.min(length.div_ceil(shards as u64) * shard as u64);
        };
        let sum = |sizes: &[u32]| sizes.iter().copied().map(u128::from).sum::<u128>();
        (u128::from(length) * sum(&sizes[..shard]) / sum(sizes)) as u64
    }

    /// Returns the names of the senders' tensors that the tensor `name` is made of.
    pub fn sources<'a>(&'a self, name: &'a String) -> &'a [String] {
        if self.fuse.is_empty() { std::slice::from_ref(name) } else { &self.fuse }
    }
}

/// All that one rank holds.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Inventory {
    pub tensors: Vec<(Tensor, TensorLayout)>,
    /// The patterns that matched none of the tensors.
    pub idle_rules: BTreeSet<String>,
}

impl Layout {
    pub fn read(path: &Path) -> Result<Self> {
        let layout: Self = TextFile::read(path)?.toml()?;
        // An empty file is more likely a mishap, and would make shards pass for whole tensors.
        ensure!(
            layout.dtype.is_some() || !layout.tensors.is_empty(),
            "{}: it has no rule; add a [[tensors]] entry, or name no layout",
            path.display()
        );
        Ok(layout)
    }

    pub fn check_for_senders(&self) -> Result<()> {
        let is_plain = |Rule { dtype, placement, .. }: &Rule| {
            dtype.is_none() && placement.fuse.is_empty() && placement.block.is_none()
        };
        ensure!(
            self.dtype.is_none() && self.tensors.iter().all(is_plain),
            "`dtype`, `fuse` and `block` belong in the receivers' layout, not the senders'"
        );
        Ok(())
    }

    fn rule_for(&self, name: &str) -> Option<(&Rule, TensorLayout)> {
        self.tensors.iter().find_map(|rule| {
            let stars = captures(&rule.pattern, name)?;
            let fuse = rule.placement.fuse.iter().map(|part| filled(part, &stars)).collect();
            Some((rule, TensorLayout { fuse, ..rule.placement.clone() }))
        })
    }

    pub fn inventory(&self, tensors: &[Tensor]) -> Inventory {
        let mut idle_rules = BTreeSet::from_iter(self.tensors.iter().map(|r| r.pattern.clone()));
        let placed = |tensor: &Tensor| {
            let (rule, placement) = self.rule_for(&tensor.name).unzip();
            rule.map(|rule| idle_rules.remove(&rule.pattern));
            (tensor.clone(), placement.unwrap_or_default())
        };
        Inventory { tensors: tensors.iter().map(placed).collect(), idle_rules }
    }

    /// Refuses a receiver's tensors if they are not of the types that these rules ask for.
    pub fn check_types(&self, held: &[Tensor], model: &[Tensor]) -> Result<()> {
        let convertible = model.iter().filter(|tensor| tensor.dtype.is_convertible());
        let convertible = BTreeSet::from_iter(convertible.map(|tensor| &tensor.name));
        for Tensor { name, dtype, .. } in held {
            let (rule, placement) = self.rule_for(name).unzip();
            if let Some(Conversion(wanted)) = rule.and_then(|rule| rule.dtype).or(self.dtype)
                && convertible.contains(&placement.unwrap_or_default().sources(name)[0])
            {
                ensure!(
                    *dtype == wanted,
                    "tensor {name:?} is {dtype}, and the layout says {wanted}"
                );
            }
        }
        Ok(())
    }

    /// Returns what one rank holds if its side has all of `model`, laid out by these rules.
    pub fn share(&self, model: &[Tensor], rank: usize, ranks: usize) -> Result<Vec<Tensor>> {
        let by_name = BTreeMap::from_iter(model.iter().map(|tensor| (&*tensor.name, tensor)));
        let mut names = BTreeSet::from_iter(model.iter().map(|tensor| tensor.name.clone()));
        let mut fused = Vec::new();
        for Rule { pattern, placement, .. } in &self.tensors {
            let Some(first) = placement.fuse.first() else { continue };
            for stars in model.iter().filter_map(|tensor| captures(first, &tensor.name)) {
                placement.fuse.iter().for_each(|part| _ = names.remove(&filled(part, &stars)));
                fused.push(filled(pattern, &stars));
            }
        }
        names.extend(fused);
        let mut share = Vec::new();
        for name in &names {
            let added = self.add_share(name, &by_name, rank, ranks, &mut share);
            added.with_context(|| format!("tensor {name:?}"))?;
        }
        Ok(share)
    }

    fn add_share(
        &self,
        name: &String,
        model: &BTreeMap<&str, &Tensor>,
        rank: usize,
        ranks: usize,
        share: &mut Vec<Tensor>,
    ) -> Result<()> {
        let (rule, placement) = self.rule_for(name).unzip();
        let placement = placement.unwrap_or_default();
        let shards = placement.shards_among(ranks)?;
        let mut parts = Vec::new();
        for source in placement.sources(name) {
            let found = model.get(&**source);
            let mut part = (*found.with_context(|| format!("no sender has {source:?}"))?).clone();
            if let Some(dimension) = placement.shard {
                let length = length_of(&part.shape, dimension)?;
                let cut = |shard| placement.cut(length, shard, shards);
                part.shape[dimension] = cut(rank % shards + 1) - cut(rank % shards);
            }
            parts.push(part);
        }
        let source = parts[0].dtype;
        let shape = fused_shape(&parts, placement.fuse_dim)?;
        let wanted = rule.and_then(|rule| rule.dtype).or(self.dtype);
        let dtype = wanted.filter(|_| source.is_convertible()).map_or(source, |wanted| wanted.0);
        let tensor = Tensor { name: name.clone(), dtype, shape };
        tensor.check()?;
        if dtype == Dtype::F8E4M3 && source != dtype {
            share.push(tensor.scales(placement.block()));
        }
        share.push(tensor);
        Ok(())
    }
}

pub fn length_of(shape: &[u64], dimension: usize) -> Result<u64> {
    let missing = || format!("its shape {shape:?} has no dimension {dimension}; they count from 0");
    shape.get(dimension).copied().with_context(missing)
}

/// Returns whether two shapes are the same, apart from one dimension.
pub fn agree_beside(a: &[u64], b: &[u64], dimension: Option<usize>) -> bool {
    a.len() == b.len() && (0..a.len()).all(|at| Some(at) == dimension || a[at] == b[at])
}

/// Returns the shape of `parts` joined one after another along `dimension`.
pub fn fused_shape(parts: &[Tensor], dimension: usize) -> Result<Vec<u64>> {
    let [first, rest @ ..] = parts else { bail!("it has no parts") };
    let mut shape = first.shape.clone();
    for part in rest {
        ensure!(
            agree_beside(&shape, &part.shape, Some(dimension)),
            "{:?} is {first} and {:?} is {part}, which do not join along dimension {dimension}",
            first.name,
            part.name,
        );
        let length = length_of(&part.shape, dimension)?;
        shape[dimension] = shape[dimension].saturating_add(length);
    }
    Ok(shape)
}

/// Returns what each `*` stands for, if `name` matches. An earlier `*` takes as little as it can.
fn captures<'a>(pattern: &str, name: &'a str) -> Option<Vec<&'a str>> {
    let mut literals = pattern.split('*');
    let rest = name.strip_prefix(literals.next()?)?;
    let Some(last) = literals.next_back() else { return rest.is_empty().then(Vec::new) };
    let mut rest = rest.strip_suffix(last)?;
    let mut stars = Vec::new();
    for literal in literals {
        let (star, after) = rest.split_once(literal)?;
        stars.push(star);
        rest = after;
    }
    stars.push(rest);
    Some(stars)
}

fn filled(pattern: &str, stars: &[&str]) -> String {
    let literals = pattern.split('*').zip(stars.iter().chain([&""]));
    literals.flat_map(|(literal, star)| [literal, star]).collect()
}
