//! The entries and the sizes of the reference protocol's matrices.

pub fn xorshift(mut x: u32) -> u32 {
    x ^= x << 13;
    x ^= x >> 17;
    x ^ x << 5
}

/// What entry (i, j) is made from. It depends on `i + j` alone.
pub fn state(seed: u64, diagonal: usize) -> u32 {
    (0..10).fold(seed.wrapping_add(diagonal as u64) as u32, |x, _| xorshift(x))
}

pub fn worker_entry(seed: u64, diagonal: usize) -> f32 {
    state(seed, diagonal) as f32 / 4_294_967_296.0
}

pub fn validator_entry(seed: u64, diagonal: usize) -> f32 {
    (f64::from(state(seed, diagonal)) / f64::from(u32::MAX)) as f32
}

/// The largest buffer, in GB, that doubling reaches while it still holds the one before.
pub fn usable_vram(free_bytes: u64) -> f64 {
    let sizes = std::iter::successors(Some(2_u64 << 20), |size| size.checked_mul(2));
    sizes.take_while(|size| size.saturating_add(size / 2) <= free_bytes).last().unwrap_or(0) as f64
        / 1e9
}

fn side(vram_gb: f64, element_bytes: f64, share: f64) -> usize {
    (vram_gb * share * 1e9 / (2.0 * element_bytes)).sqrt() as usize / 32 * 32
}

/// For FP16 and for FP32.
pub fn benchmark_sides(vram_gb: f64) -> [usize; 2] {
    [side(vram_gb, 2.0, 1.0), side(vram_gb, 4.0, 0.5)]
}

pub fn proof_side(vram_gb: f64) -> usize {
    side(vram_gb, 4.0, 0.1)
}
