//! The native half of Python's `Receiver`.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use pyo3::exceptions::PyTimeoutError;
use pyo3::prelude::*;
use rigboot_weights::background::BackgroundReceiver;
use rigboot_weights::memory::Memory;
use rigboot_weights::rank::Side;
use rigboot_weights::receiver::{self, ReceiveBuffers, VersionEvent};

use crate::arrays::Array;
use crate::job::{Job, Signals, TransportFields, fields_of, with};

/// How often a wait checks for Python's signals.
const TICK: Duration = Duration::from_millis(100);

enum Buffering {
    /// A version arrives in `hidden`, and is copied to `arrays` once every receiver has all of it.
    Copied {
        receiver: Box<receiver::Receiver>,
        hidden: Vec<Memory>,
        arrays: Vec<Memory>,
    },
    InPlace(Box<receiver::Receiver>),
    Double(BackgroundReceiver),
}

impl Buffering {
    /// Returns a version only once all of it has arrived.
    fn next(&mut self, max_wait: Duration) -> Result<VersionEvent> {
        match self {
            Self::Double(background) => background.next(max_wait),
            Self::InPlace(receiver) => accept_next(receiver, max_wait),
            Self::Copied { receiver, hidden, arrays } => {
                let event = accept_next(receiver, max_wait)?;
                if matches!(event, VersionEvent::Version(_)) {
                    arrays.iter().zip(hidden).for_each(|(array, values)| array.copy_from(values));
                }
                Ok(event)
            }
        }
    }

    fn into_receiver(self) -> Option<receiver::Receiver> {
        match self {
            Self::Copied { receiver, .. } | Self::InPlace(receiver) => Some(*receiver),
            Self::Double(background) => background.stop(),
        }
    }
}

fn accept_next(receiver: &mut receiver::Receiver, max_wait: Duration) -> Result<VersionEvent> {
    match receiver.next(max_wait)? {
        VersionEvent::Version(_) => receiver.accept().map(VersionEvent::Version),
        other => Ok(other),
    }
}

#[pyclass(frozen)]
pub struct Receiver {
    buffering: Mutex<Option<Buffering>>,
    signals: Signals,
    transport: TransportFields,
    /// The last version that `wait` took. Python may raise before it has stored what `wait`
    /// returns.
    version: AtomicU64,
}

#[pymethods]
impl Receiver {
    /// Versions go to the buffers in turn, beginning with the first.
    #[new]
    fn new(py: Python, job: &Job, buffers: Vec<Vec<Array>>, in_place: bool) -> PyResult<Self> {
        job.signals.run(py, || {
            let (options, layout) = job.resolve(Side::Receiver)?;
            let tensors =
                buffers.iter().take(1).flatten().map(Array::tensor).collect::<Result<_>>()?;
            let memory = |buffer: Vec<Array>| buffer.into_iter().map(Array::into_memory).collect();
            let buffers: Vec<Vec<Memory>> =
                buffers.into_iter().map(memory).collect::<Result<_>>()?;
            let mut transport = TransportFields::default();
            let join = |buffers| {
                let prepare = |_: &_| Ok(ReceiveBuffers { tensors, buffers });
                let receiver = receiver::Receiver::join(&options, &layout, prepare)?;
                transport = fields_of(&receiver.transport);
                anyhow::Ok(Box::new(receiver))
            };
            let buffering = match &buffers[..] {
                [_] if in_place => Buffering::InPlace(join(buffers)?),
                [arrays] => {
                    let hidden = arrays.iter().map(|array| Memory::zeroed(array.length()));
                    let hidden = hidden.collect::<Result<Vec<_>>>()?;
                    let receiver = join(vec![hidden.clone()])?;
                    Buffering::Copied { receiver, hidden, arrays: arrays.clone() }
                }
                _ => Buffering::Double(BackgroundReceiver::start(*join(buffers)?)?),
            };
            Ok(Self {
                buffering: Mutex::new(Some(buffering)),
                signals: job.signals.clone(),
                transport,
                version: 0.into(),
            })
        })
    }

    fn transport(&self) -> TransportFields {
        self.transport.clone()
    }

    fn version(&self) -> u64 {
        self.version.load(Ordering::Acquire)
    }

    fn wait(&self, py: Python, seconds: Option<f64>) -> PyResult<Option<u64>> {
        let limit = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds.max(0.0)).ok());
        let limit = limit.unwrap_or(Duration::MAX);
        let started = Instant::now();
        loop {
            let max_wait = limit.saturating_sub(started.elapsed()).min(TICK);
            let next = |slot: &mut Option<Buffering>| {
                let next = slot.as_mut().context("it is closed")?.next(max_wait)?;
                if let VersionEvent::Version(version) = next {
                    self.version.store(version, Ordering::Release);
                }
                Ok(next)
            };
            match self.signals.run(py, || with(&self.buffering, next))? {
                VersionEvent::Version(version) => return Ok(Some(version)),
                VersionEvent::End => return Ok(None),
                VersionEvent::NotYet if started.elapsed() < limit => py.check_signals()?,
                VersionEvent::NotYet => {
                    return Err(PyTimeoutError::new_err("there is no new version yet"));
                }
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
