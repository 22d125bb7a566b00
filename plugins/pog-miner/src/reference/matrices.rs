//! The entries and the sizes of the reference protocol's matrices.

pub fn xorshift(mut x: u32) -> u32 {
    x ^= x << 13;
    x ^= x >> 17;
    x ^ x << 5
}

/// Returns the value that entry (i, j) is made from. It depends on `i + j` alone.
pub fn state(seed: u64, diagonal: usize) -> u32 {
    (0..10).fold(seed.wrapping_add(diagonal as u64) as u32, |x, _| xorshift(x))
}

pub fn worker_entry(seed: u64, diagonal: usize) -> f32 {
    state(seed, diagonal) as f32 / 4_294_967_296.0
}

pub fn validator_entry(seed: u64, diagonal: usize) -> f32 {
    (f64::from(state(seed, diagonal)) / f64::from(u32::MAX)) as f32
}

/// Returns the size in GB of the largest buffer that doubling reaches while the previous buffer is
/// still held.
pub fn usable_vram(free_bytes: u64) -> f64 {
    let sizes = std::iter::successors(Some(2_u64 << 20), |size| size.checked_mul(2));
    sizes.take_while(|size| size.saturating_add(size / 2) <= free_bytes).last().unwrap_or(0) as f64
        / 1e9
}

fn side(vram_gb: f64, element_bytes: f64, share: f64) -> usize {
    (vram_gb * share * 1e9 / (2.0 * element_bytes)).sqrt() as usize / 32 * 32
}

/// Returns the sides of the FP16 and the FP32 benchmark.
pub fn benchmark_sides(vram_gb: f64) -> [usize; 2] {
    [side(vram_gb, 2.0, 1.0), side(vram_gb, 4.0, 0.5)]
}

pub fn proof_side(vram_gb: f64) -> usize {
    side(vram_gb, 4.0, 0.1)
}
