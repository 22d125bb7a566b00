//! `rigboot_weights._native`. The package's Python half finds each array's memory, and is the API.

mod arrays;
mod job;
mod receiver;
mod sender;

pyo3::create_exception!(
    rigboot_weights,
    Error,
    pyo3::exceptions::PyRuntimeError,
    "The job was refused, or has failed."
);

#[pyo3::pymodule(name = "_native")]
mod native {
    #[pymodule_export]
    use super::{Error, job::Job, receiver::Receiver, sender::Sender};
}
