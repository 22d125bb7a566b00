//! A double-buffered receiver on its own thread, which fills one buffer while the other is read.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Result, anyhow};

use crate::receiver::{Next, Receiver};

const TICK: Duration = Duration::from_millis(50);

pub struct Background {
    /// Each message frees the older buffer. Dropping it stops the thread.
    releases: mpsc::Sender<()>,
    outcomes: mpsc::Receiver<Result<u64, String>>,
    failure: Option<String>,
    thread: JoinHandle<Receiver>,
}

impl Background {
    /// The first version is taken at once, since its buffer is not in use.
    pub fn start(mut receiver: Receiver) -> Result<Self> {
        let ((releases, released), (report, outcomes)) = (mpsc::channel(), mpsc::channel());
        receiver.member.interrupt = None;
        let thread = thread::Builder::new().spawn(move || {
            let deliver = |version| drop(report.send(Ok(version)));
            if let Err(error) = receive(&mut receiver, &released, deliver) {
                let _ = report.send(Err(format!("{error:#}")));
            }
            receiver
        })?;
        Ok(Self { releases, outcomes, failure: None, thread })
    }

    /// The version that this gives is whole. The one before it must not be read any more.
    pub fn next(&mut self, patience: Duration) -> Result<Next> {
        if let Some(failure) = &self.failure {
            return Err(anyhow!("{failure}"));
        }
        match self.outcomes.recv_timeout(patience) {
            Ok(Ok(version)) => {
                let _ = self.releases.send(());
                Ok(Next::Version(version))
            }
            Ok(Err(failure)) => Err(anyhow!("{}", self.failure.insert(failure))),
            Err(RecvTimeoutError::Timeout) => Ok(Next::NotYet),
            Err(RecvTimeoutError::Disconnected) => Ok(Next::End),
        }
    }

    /// Waits for a version that is being written.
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
    let (mut is_free, mut is_offered) = (true, false);
    loop {
        match released.recv_timeout(if is_offered { TICK } else { Duration::ZERO }) {
            Ok(()) => is_free = true,
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
            Err(RecvTimeoutError::Timeout) => {}
        }
        match receiver.next(if is_offered { Duration::ZERO } else { TICK })? {
            Next::Version(_) => is_offered = true,
            Next::NotYet => {}
            Next::End => return Ok(()),
        }
        if is_free && is_offered {
            deliver(receiver.accept()?);
            (is_free, is_offered) = (false, false);
        }
    }
}
