//! The native half of Python's `Sender`.

use anyhow::{Context, Result};
use parking_lot::Mutex;
use pyo3::prelude::*;
use rigboot_weights::rank::Side;
use rigboot_weights::sender;

use crate::arrays::Array;
use crate::job::{Job, Signals, TransportFields, fields_of, with};

#[pyclass(frozen)]
pub struct Sender {
    sender: Mutex<Option<sender::Sender>>,
    /// Each array comes with its size in bytes.
    arrays: Vec<(Array, u64)>,
    signals: Signals,
    transport: TransportFields,
}

#[pymethods]
impl Sender {
    #[new]
    fn new(py: Python, job: &Job, arrays: Vec<Array>, staging_mb: u32) -> PyResult<Self> {
        job.signals.run(py, || {
            let (options, layout) = job.resolve(Side::Sender)?;
            let tensors = arrays.iter().map(Array::tensor).collect::<Result<Vec<_>>>()?;
            let sender = sender::Sender::join(&options, &tensors, &layout, staging_mb)?;
            let arrays = arrays.into_iter().zip(tensors.iter().map(|t| t.bytes())).collect();
            let transport = fields_of(&sender.transport);
            Ok(Self {
                sender: Mutex::new(Some(sender)),
                arrays,
                signals: job.signals.clone(),
                transport,
            })
        })
    }

    fn transport(&self) -> TransportFields {
        self.transport.clone()
    }

    fn push(&self, py: Python) -> PyResult<u64> {
        let values = Vec::from_iter(self.arrays.iter().map(|(array, bytes)| array.values(*bytes)));
        let push = |sender: &mut Option<sender::Sender>| {
            sender.as_mut().context("it is closed")?.push(&values)
        };
        self.signals.run(py, || with(&self.sender, push))
    }

    fn close(&self, py: Python, failure: Option<&str>) -> PyResult<()> {
        self.signals.run(py, || {
            match (with(&self.sender, |sender| Ok(sender.take()))?, failure) {
                (Some(sender), None) => sender.leave(),
                (Some(sender), Some(cause)) => sender.abort(cause),
                (None, _) => {}
            }
            Ok(())
        })
    }
}
