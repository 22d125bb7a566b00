use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use pyo3::exceptions::PyTimeoutError;
use pyo3::prelude::*;
use rigboot_weights::background::Background;
use rigboot_weights::rank::Side;
use rigboot_weights::receiver::{self, Holdings, Next};

use crate::arrays::Array;
use crate::job::{Job, Signals, with};

/// Between looks at Python's signals.
const TICK: Duration = Duration::from_millis(100);

enum Buffering {
    Single(Box<receiver::Receiver>),
    Double(Background),
}

impl Buffering {
    /// A version that this gives is whole.
    fn next(&mut self, patience: Duration) -> Result<Next> {
        match self {
            Self::Double(background) => background.next(patience),
            Self::Single(receiver) => match receiver.next(patience)? {
                Next::Version(_) => receiver.accept().map(Next::Version),
                other => Ok(other),
            },
        }
    }

    fn into_receiver(self) -> Option<receiver::Receiver> {
        match self {
            Self::Single(receiver) => Some(*receiver),
            Self::Double(background) => background.stop(),
        }
    }
}

#[pyclass(frozen)]
pub struct Receiver {
    buffering: Mutex<Option<Buffering>>,
    signals: Signals,
    /// The last that `wait` took. Python may raise before it has stored what `wait` returns.
    version: AtomicU64,
}

#[pymethods]
impl Receiver {
    /// Versions go to the buffers in turn, beginning with the first.
    #[new]
    fn new(py: Python, job: &Job, buffers: Vec<Vec<Array>>) -> PyResult<Self> {
        job.signals.run(py, || {
            let (options, layout) = job.resolve(Side::Receiver)?;
            let is_double = buffers.len() > 1;
            let tensors =
                buffers.iter().take(1).flatten().map(Array::tensor).collect::<Result<_>>()?;
            let memory = |buffer: Vec<Array>| buffer.into_iter().map(Array::into_memory).collect();
            let buffers = buffers.into_iter().map(memory).collect::<Result<_>>()?;
            let receiver =
                receiver::Receiver::join(&options, &layout, |_| Ok(Holdings { tensors, buffers }))?;
            let buffering = match is_double {
                true => Buffering::Double(Background::start(receiver)?),
                false => Buffering::Single(receiver.into()),
            };
            Ok(Self {
                buffering: Mutex::new(Some(buffering)),
                signals: job.signals.clone(),
                version: 0.into(),
            })
        })
    }

    fn version(&self) -> u64 {
        self.version.load(Ordering::Acquire)
    }

    fn wait(&self, py: Python, seconds: Option<f64>) -> PyResult<Option<u64>> {
        let limit = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds.max(0.0)).ok());
        let (limit, started) = (limit.unwrap_or(Duration::MAX), Instant::now());
        loop {
            let patience = limit.saturating_sub(started.elapsed()).min(TICK);
            let next = |slot: &mut Option<Buffering>| {
                let next = slot.as_mut().context("it is closed")?.next(patience)?;
                if let Next::Version(version) = next {
                    self.version.store(version, Ordering::Release);
                }
                Ok(next)
            };
            match self.signals.run(py, || with(&self.buffering, next))? {
                Next::Version(version) => return Ok(Some(version)),
                Next::End => return Ok(None),
                Next::NotYet if started.elapsed() < limit => py.check_signals()?,
                Next::NotYet => return Err(PyTimeoutError::new_err("there is no new version yet")),
            }
        }
    }

    fn close(&self, py: Python, failure: Option<&str>) -> PyResult<()> {
        self.signals.run(py, || {
            let buffering = with(&self.buffering, |slot| Ok(slot.take()))?;
            match (buffering.and_then(Buffering::into_receiver), failure) {
                (Some(receiver), None) => receiver.leave(),
                (Some(receiver), Some(cause)) => receiver.abort(cause),
                (None, _) => {}
            }
            Ok(())
        })
    }
}
