//! Shares work out among threads.

use std::num::NonZeroUsize;

use parking_lot::Mutex;

pub fn cores() -> NonZeroUsize {
    std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN)
}

/// Returns the outputs in the order of the inputs. Each thread calls `make_worker` once for a
/// worker of its own, which then takes the next input whenever it is free.
pub fn map<Input, Output: Send, Worker: FnMut(Input) -> Output>(
    threads: usize,
    inputs: impl ExactSizeIterator<Item = Input> + Send,
    make_worker: impl Fn() -> Worker + Sync,
) -> Vec<Output> {
    let threads = threads.min(inputs.len());
    let queue = Mutex::new(inputs.enumerate());
    let work = || {
        let mut worker = make_worker();
        let next = || queue.lock().next();
        Vec::from_iter(std::iter::from_fn(next).map(|(number, input)| (number, worker(input))))
    };
    let mut outputs = std::thread::scope(|scope| {
        // Where the system refuses a thread, the others do its share.
        let spawn = |_| std::thread::Builder::new().spawn_scoped(scope, work).ok();
        let others = Vec::from_iter((1..threads).map_while(spawn));
        let mut outputs = work();
        for other in others {
            outputs.extend(other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        }
        outputs
    });
    outputs.sort_unstable_by_key(|(number, _)| *number);
    outputs.into_iter().map(|(_, output)| output).collect()
}
