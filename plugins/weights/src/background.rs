//! A double-buffered receiver on its own thread, which fills one buffer while the other is read.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Result, anyhow};

use crate::receiver::{Receiver, VersionEvent};

const TICK: Duration = Duration::from_millis(50);

pub struct BackgroundReceiver {
    /// Each message frees the older buffer. Dropping this sender stops the thread.
    releases: mpsc::Sender<()>,
    outcomes: mpsc::Receiver<Result<u64, String>>,
    failure: Option<String>,
    thread: JoinHandle<Receiver>,
}

impl BackgroundReceiver {
    /// The first version is taken at once, since its buffer is not in use.
    pub fn start(mut receiver: Receiver) -> Result<Self> {
        let (releases, released) = mpsc::channel();
        let (report, outcomes) = mpsc::channel();
        receiver.client.interrupt = None;
        let thread = thread::Builder::new().spawn(move || {
            let deliver = |version| {
                let _ = report.send(Ok(version));
            };
            if let Err(error) = receive(&mut receiver, &released, deliver) {
                let _ = report.send(Err(format!("{error:#}")));
            }
            receiver
        })?;
        Ok(Self { releases, outcomes, failure: None, thread })
    }

    /// Returns a version only once all of it has arrived. The one before it must not be read any
    /// more.
    pub fn next(&mut self, max_wait: Duration) -> Result<VersionEvent> {
        if let Some(failure) = &self.failure {
            return Err(anyhow!("{failure}"));
        }
        match self.outcomes.recv_timeout(max_wait) {
            Ok(Ok(version)) => {
                let _ = self.releases.send(());
                Ok(VersionEvent::Version(version))
            }
            Ok(Err(failure)) => Err(anyhow!("{}", self.failure.insert(failure))),
            Err(RecvTimeoutError::Timeout) => Ok(VersionEvent::NotYet),
            Err(RecvTimeoutError::Disconnected) => Ok(VersionEvent::End),
        }
    }

    /// Stops the thread, after waiting for any version that is being written.
    pub fn stop(self) -> Option<Receiver> {
        drop(self.releases);
        self.thread.join().ok()
    }
}

fn receive(
    receiver: &mut Receiver,
    released: &mpsc::Receiver<()>,
    deliver: impl Fn(u64),
) -> Result<()> {
    let mut is_free = true;
    let mut is_offered = false;
    loop {
        match released.recv_timeout(if is_offered { TICK } else { Duration::ZERO }) {
            Ok(()) => is_free = true,
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
            Err(RecvTimeoutError::Timeout) => {}
        }
        match receiver.next(if is_offered { Duration::ZERO } else { TICK })? {
            VersionEvent::Version(_) => is_offered = true,
            VersionEvent::NotYet => {}
            VersionEvent::End => return Ok(()),
        }
        if is_free && is_offered {
            deliver(receiver.accept()?);
            is_free = false;
            is_offered = false;
        }
    }
}
