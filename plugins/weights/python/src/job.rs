//! What senders and receivers have in common: their settings, and waiting without Python's lock.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use pyo3::prelude::*;
use rigboot_weights::fabric::Provider;
use rigboot_weights::launch::{Launch, RankOptions};
use rigboot_weights::layout::Layout;
use rigboot_weights::rank::Side;
use rigboot_weights::transport::Transport;

/// The exception that a signal's handler raised during a wait.
#[derive(Clone, Default)]
pub struct Signals(Arc<Mutex<Option<PyErr>>>);

impl Signals {
    pub fn check(&self) -> Result<()> {
        Python::attach(|py| py.check_signals()).map_err(|raised| {
            *self.0.lock() = Some(raised);
            anyhow::anyhow!("it was interrupted")
        })
    }

    /// Runs `work` without the interpreter's lock, so that other Python threads run meanwhile.
    pub fn run<T: Send>(&self, py: Python, work: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
        py.detach(work).map_err(|error| {
            let raised = self.0.lock().take();
            raised.unwrap_or_else(|| crate::Error::new_err(format!("{error:#}")))
        })
    }
}

#[derive(FromPyObject)]
struct Settings {
    at: Option<String>,
    rank: Option<u32>,
    ranks: Option<u32>,
    senders: Option<u32>,
    key_file: Option<PathBuf>,
    provider: Option<String>,
    device: Option<String>,
    timeout: f64,
}

#[pyclass(frozen)]
pub struct Job {
    settings: Settings,
    layout_file: Option<PathBuf>,
    /// The layout as JSON. It counts only if there is no layout file.
    layout: String,
    pub signals: Signals,
}

#[pymethods]
impl Job {
    #[new]
    fn new(settings: Settings, layout_file: Option<PathBuf>, layout: String) -> Self {
        Self { settings, layout_file, layout, signals: Signals::default() }
    }
}

impl Job {
    pub fn resolve(&self, side: Side) -> Result<(RankOptions, Layout)> {
        let Settings { at, rank, ranks, senders, key_file, provider, device, timeout } =
            &self.settings;
        let launch = Launch {
            at: at.clone(),
            rank: *rank,
            ranks: *ranks,
            senders: *senders,
            key_file: key_file.clone(),
            provider: provider.as_deref().map(Provider::named).transpose()?,
            device: device.clone(),
            timeout: *timeout,
        };
        let layout = match &self.layout_file {
            Some(path) => Layout::read(path)?,
            None => {
                serde_json::from_value(serde_json::from_str(&self.layout)?).context("the layout")?
            }
        };
        let signals = self.signals.clone();
        let interrupt = Arc::new(move || signals.check());
        Ok((RankOptions { interrupt: Some(interrupt), ..launch.resolve(side)? }, layout))
    }
}

/// A rank's provider, its device, and its warning about TCP.
pub type TransportFields = (String, String, Option<String>);

pub fn fields_of(transport: &Transport) -> TransportFields {
    (transport.provider.to_string(), transport.device.clone(), transport.warning.clone())
}

/// Runs `work` on what a handle holds. A second thread is refused, since the calls would have no
/// order.
pub fn with<T, R>(
    handle: &Mutex<Option<T>>,
    work: impl FnOnce(&mut Option<T>) -> Result<R>,
) -> Result<R> {
    work(&mut *handle.try_lock().context("another thread is using it")?)
}
