//! A rank into whose memory the weights are written.

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::arrival::{Arrival, POLL_TIMEOUT};
use crate::control::messages::{CoordinatorMessage, Destination, JobPlan, RankMessage, Welcome};
use crate::control::{CoordinatorClient, out_of_turn};
use crate::fabric::{Completion, Endpoint};
use crate::inbox::{Inbox, Route};
use crate::launch::RankOptions;
use crate::layout::{Inventory, Layout};
use crate::memory::Memory;
use crate::schedule::{Model, ReceivePlan, total_bytes};
use crate::seal::Sealer;
use crate::tensor::Tensor;
use crate::transport::Transport;

/// The pause between polls while only acknowledgements are left to send.
const SHORT_POLL_TIMEOUT: Duration = Duration::from_millis(2);

/// A receiver's tensors, and their memory by buffer and then by tensor. Versions go to the buffers
/// in turn, beginning with the first. Without buffers, each version goes through the inbox to the
/// memory that [`Receiver::accept_into`] is given.
pub struct ReceiveBuffers {
    pub tensors: Vec<Tensor>,
    pub buffers: Vec<Vec<Memory>>,
}

/// A long task calls this whenever it has advanced. An error means that the job has failed.
pub type Progress<'a> = &'a mut dyn FnMut() -> Result<()>;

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
    inbox: Inbox,
    held: ReceiveBuffers,
    version: u64,
    pub transport: Transport,
}

impl Receiver {
    /// Returns once the whole job has its schedule. `prepare` is given the senders' whole tensors.
    pub fn join(
        options: &RankOptions,
        layout: &Layout,
        prepare: impl FnOnce(&[Tensor]) -> Result<ReceiveBuffers>,
    ) -> Result<Self> {
        let (mut client, welcome) = CoordinatorClient::join(options, Inventory::default())?;
        let held = client.guard(|_| prepare(&welcome.catalogue))?;
        let (endpoint, inbox, transport) =
            client.guard(|client| register(client, &welcome, layout, &held))?;
        Ok(Self { endpoint: Some(endpoint), client, inbox, held, version: 0, transport })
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

    /// Lets the offered version into its buffer, and returns once every receiver has checked all of
    /// it. After an error that buffer holds a mixture.
    pub fn accept(&mut self) -> Result<u64> {
        let buffer = self.held.buffers.get(self.version as usize % self.held.buffers.len().max(1));
        self.accept_into(&buffer.context("it has no buffer")?.clone(), |_| Ok(()))
    }

    /// Does as [`Self::accept`], but runs `store` between the check and the report that this rank has
    /// the version. If the receiver has buffers, `buffer` must be the one whose turn it is.
    pub fn accept_into(
        &mut self,
        buffer: &[Memory],
        store: impl FnOnce(Progress) -> Result<()>,
    ) -> Result<u64> {
        let mut endpoint = self.endpoint.take();
        let version = self.version + 1;
        let tensors = &self.held.tensors;
        let arrival = Arrival { version, inbox: &self.inbox, tensors, buffer };
        self.client.guard(|client| {
            let endpoint = endpoint.as_mut().context("the job has failed")?;
            check_fit(buffer, tensors)?;
            client.send(&RankMessage::Open);
            let CoordinatorMessage::Go(_) = client.next()? else { return Err(out_of_turn()) };
            arrival.run(client, endpoint)?;
            store(&mut || acknowledge(endpoint).and_then(|()| client.report_progress()))?;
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

fn check_fit(buffer: &[Memory], tensors: &[Tensor]) -> Result<()> {
    let sizes = buffer.iter().map(|memory| memory.length() as u64);
    ensure!(sizes.eq(tensors.iter().map(Tensor::bytes)), "a buffer does not fit the tensors");
    Ok(())
}

fn register(
    client: &mut CoordinatorClient,
    welcome: &Welcome,
    layout: &Layout,
    ReceiveBuffers { tensors, buffers }: &ReceiveBuffers,
) -> Result<(Endpoint, Inbox, Transport)> {
    tensors.iter().try_for_each(Tensor::check)?;
    layout.check_types(tensors, &welcome.catalogue)?;
    buffers.iter().try_for_each(|buffer| check_fit(buffer, tensors))?;
    let (mut endpoint, transport) = client.open_endpoint(welcome)?;
    client.send(&RankMessage::Holds(layout.inventory(tensors)));
    let CoordinatorMessage::Plan(job) = client.next()? else { return Err(out_of_turn()) };
    let JobPlan { senders, receivers, links, batch_bytes, receiver_count } = job;
    let model = Model::new(&senders, &receivers)?;
    let plan = ReceivePlan::new(&model, &links, receiver_count, client.rank.number, &batch_bytes);
    let planned = Vec::from_iter(plan.batches.iter().map(|batches| total_bytes(batches)));

    // libfabric's memory keys cross a `tcp` connection in clear, so there no tensor is exposed. A
    // card refuses some memory, such as a mapped file on a disk, and the inbox then takes its place.
    let provider = welcome.provider;
    let buffers = match provider.is_encrypted() {
        true => Vec::new(),
        false => endpoint.expose_all(buffers).unwrap_or_default(),
    };
    let route = Route::to(&buffers);
    let inbox = Inbox::new(plan, route, Sealer::new(welcome.secret, provider), provider.is_rdma())?;
    client.send(&RankMessage::Registered(Destination {
        address: endpoint.address()?,
        bell: endpoint.expose(&Memory::zeroed(1)?)?,
        inbox: endpoint.expose(inbox.memory())?,
        inbox_starts: inbox.starts(),
        buffers,
    }));
    let CoordinatorMessage::Expect(bytes) = client.next()? else { return Err(out_of_turn()) };
    ensure!(
        bytes == planned
            && bytes.iter().sum::<u64>() == tensors.iter().map(Tensor::bytes).sum::<u64>(),
        "the senders' schedules do not fill its tensors"
    );
    Ok((endpoint, inbox, transport))
}

/// Senders may still lack acknowledgements, which a provider sends only while it is polled.
fn acknowledge(endpoint: &mut Endpoint) -> Result<()> {
    let mut completions = Vec::new();
    endpoint.poll(Duration::ZERO, &mut completions)?;
    let is_write = |completion: &Completion| matches!(completion, Completion::Landed(_));
    ensure!(!completions.iter().any(is_write), "it got a write that is not in the schedule");
    Ok(())
}

fn await_other_receivers(client: &mut CoordinatorClient, endpoint: &mut Endpoint) -> Result<()> {
    let mut max_wait = SHORT_POLL_TIMEOUT;
    loop {
        acknowledge(endpoint)?;
        match client.poll(max_wait)? {
            Some(CoordinatorMessage::Done) => return Ok(()),
            Some(_) => return Err(out_of_turn()),
            None => client.check_interrupt()?,
        }
        max_wait = (max_wait + SHORT_POLL_TIMEOUT).min(POLL_TIMEOUT);
    }
}
