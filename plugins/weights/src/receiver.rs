//! A rank into whose memory the weights are written.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use crate::control::messages::{CoordinatorMessage, Destination, RankMessage, Welcome, sender_of};
use crate::control::{CoordinatorClient, out_of_turn};
use crate::fabric::{Completion, Endpoint, Provider};
use crate::launch::RankOptions;
use crate::layout::{Inventory, Layout};
use crate::memory::Memory;
use crate::tensor::Tensor;

const POLL_TIMEOUT: Duration = Duration::from_millis(50);
/// The pause between polls while only acknowledgements are left to send.
const SHORT_POLL_TIMEOUT: Duration = Duration::from_millis(2);

/// A receiver's tensors, and their memory by buffer and then by tensor. Versions go to the buffers
/// in turn, beginning with the first.
pub struct ReceiveBuffers {
    pub tensors: Vec<Tensor>,
    pub buffers: Vec<Vec<Memory>>,
}

#[derive(Debug, PartialEq)]
pub enum VersionEvent {
    /// All senders have this version, and wait for [`Receiver::accept`].
    Version(u64),
    NotYet,
    /// The senders have ended the job.
    End,
}

pub struct Receiver {
    /// This is `None` once the job has failed, so that nothing more is written.
    endpoint: Option<Endpoint>,
    pub(crate) client: CoordinatorClient,
    /// The senders that have bytes for this rank.
    senders: HashSet<usize>,
    version: u64,
    pub provider: Provider,
}

impl Receiver {
    /// Returns once the whole job has its schedule. `prepare` is given the senders' whole tensors.
    pub fn join(
        options: &RankOptions,
        layout: &Layout,
        prepare: impl FnOnce(&[Tensor]) -> Result<ReceiveBuffers>,
    ) -> Result<Self> {
        let (mut client, welcome) = CoordinatorClient::join(options, Inventory::default())?;
        let (endpoint, senders) = client
            .guard(|client| register(client, &welcome, layout, prepare(&welcome.catalogue)?))?;
        Ok(Self {
            endpoint: Some(endpoint),
            client,
            senders,
            version: 0,
            provider: welcome.provider,
        })
    }

    /// Waits for the senders to offer a version. No buffer changes meanwhile.
    pub fn next(&mut self, max_wait: Duration) -> Result<VersionEvent> {
        match self.client.poll(max_wait) {
            _ if self.client.has_ended => Ok(VersionEvent::End),
            message => match message? {
                Some(CoordinatorMessage::Offer) => Ok(VersionEvent::Version(self.version + 1)),
                Some(_) => Err(out_of_turn()),
                None => Ok(VersionEvent::NotYet),
            },
        }
    }

    /// Lets the offered version into its buffer, and returns once every receiver has all of it.
    /// After an error that buffer holds a mixture.
    pub fn accept(&mut self) -> Result<u64> {
        let mut endpoint = self.endpoint.take();
        let version = self.version + 1;
        self.client.guard(|client| {
            let endpoint = endpoint.as_mut().context("the job has failed")?;
            client.send(&RankMessage::Open);
            let CoordinatorMessage::Go(_) = client.next()? else { return Err(out_of_turn()) };
            await_doorbells(client, endpoint, self.senders.clone(), version)?;
            client.send(&RankMessage::Finished);
            await_other_receivers(client, endpoint)
        })?;
        self.endpoint = endpoint;
        self.version = version;
        Ok(version)
    }

    /// Fails if the job has failed. A receiver calls this while it waits for something else.
    pub fn check(&mut self) -> Result<()> {
        self.client.check()
    }

    pub fn leave(self) {
        self.client.leave();
    }

    /// Fails the job.
    pub fn abort(mut self, cause: &str) {
        self.client.abort(cause);
    }
}

fn register(
    client: &mut CoordinatorClient,
    welcome: &Welcome,
    layout: &Layout,
    ReceiveBuffers { tensors, buffers }: ReceiveBuffers,
) -> Result<(Endpoint, HashSet<usize>)> {
    tensors.iter().try_for_each(Tensor::check)?;
    layout.check_types(&tensors, &welcome.catalogue)?;
    let (mut endpoint, _) = client.open_endpoint(welcome)?;
    let mut regions = Vec::new();
    for buffer in &buffers {
        let sizes = buffer.iter().map(|memory| memory.length() as u64);
        ensure!(sizes.eq(tensors.iter().map(Tensor::bytes)), "a buffer does not fit the tensors");
        regions.push(buffer.iter().map(|memory| endpoint.expose(memory)).collect::<Result<_>>()?);
    }
    let bell = endpoint.expose(&Memory::zeroed(1)?)?;
    let destination = Destination { address: endpoint.address()?, bell, buffers: regions };
    client.send(&RankMessage::Registered(layout.inventory(&tensors), destination));
    let CoordinatorMessage::Start(bytes) = client.next()? else { return Err(out_of_turn()) };
    ensure!(
        bytes.iter().sum::<u64>() == tensors.iter().map(Tensor::bytes).sum::<u64>(),
        "the senders' schedules do not fill its tensors"
    );
    Ok((endpoint, (0..bytes.len()).filter(|&sender| bytes[sender] > 0).collect()))
}

/// A sender rings the doorbell once all its writes have been delivered. This wait has no deadline,
/// because the sender notices if its writes are stuck.
fn await_doorbells(
    client: &mut CoordinatorClient,
    endpoint: &mut Endpoint,
    mut senders: HashSet<usize>,
    version: u64,
) -> Result<()> {
    let mut completions = Vec::new();
    while !senders.is_empty() {
        endpoint.poll(POLL_TIMEOUT, &mut completions)?;
        for completion in completions.drain(..) {
            let sender = match completion {
                Completion::Landed(value) => sender_of(value, version),
                Completion::Failed(_, cause) => bail!("a write to it failed: {cause}"),
                Completion::Delivered(_) => None,
            };
            ensure!(
                sender.is_some_and(|sender| senders.remove(&sender)),
                "it got a write that is not in the schedule"
            );
        }
        client.check_interrupt()?;
        client.check()?;
    }
    Ok(())
}

/// Senders may still lack acknowledgements, which a provider sends only while it is polled.
fn await_other_receivers(client: &mut CoordinatorClient, endpoint: &mut Endpoint) -> Result<()> {
    let mut completions = Vec::new();
    let mut max_wait = SHORT_POLL_TIMEOUT;
    loop {
        endpoint.poll(Duration::ZERO, &mut completions)?;
        let is_write = |completion| matches!(completion, Completion::Landed(_));
        ensure!(!completions.drain(..).any(is_write), "it got a write that is not in the schedule");
        match client.poll(max_wait)? {
            Some(CoordinatorMessage::Done) => return Ok(()),
            Some(_) => return Err(out_of_turn()),
            None => client.check_interrupt()?,
        }
        max_wait = (max_wait + SHORT_POLL_TIMEOUT).min(POLL_TIMEOUT);
    }
}
