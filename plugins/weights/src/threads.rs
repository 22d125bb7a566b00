//! Chooses how many threads read or decrypt at once.

/// Several ranks often share a machine, and a few threads come near to its memory's bandwidth.
const MAX_WORKERS: usize = 4;

pub fn worker_count() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from).min(MAX_WORKERS)
}
