//! A rank into whose memory the weights are written.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use crate::control::messages::{Destination, Order, Report, Welcome, sender_of};
use crate::control::{Member, out_of_turn};
use crate::fabric::{Completion, Endpoint, Provider};
use crate::launch::Options;
use crate::layout::{Inventory, Layout};
use crate::memory::Memory;
use crate::tensor::Tensor;

const PATIENCE: Duration = Duration::from_millis(50);
/// Between polls while only acknowledgements are left to send.
const BRIEFLY: Duration = Duration::from_millis(2);

/// A receiver's tensors, and their memory by buffer and then by tensor. Versions go to the buffers
/// in turn, beginning with the first.
pub struct Holdings {
    pub tensors: Vec<Tensor>,
    pub buffers: Vec<Vec<Memory>>,
}

#[derive(Debug, PartialEq)]
pub enum Next {
    /// All senders have this version, and wait for [`Receiver::accept`].
    Version(u64),
    NotYet,
    /// The senders have ended the job.
    End,
}

pub struct Receiver {
    /// None once the job has failed, so that nothing more is written.
    endpoint: Option<Endpoint>,
    pub(crate) member: Member,
    /// Those that have bytes for this rank.
    senders: HashSet<usize>,
    version: u64,
    pub provider: Provider,
}

impl Receiver {
    /// Returns once the whole job has its schedule. `prepare` is given the senders' whole tensors.
    pub fn join(
        options: &Options,
        layout: &Layout,
        prepare: impl FnOnce(&[Tensor]) -> Result<Holdings>,
    ) -> Result<Self> {
        let (mut member, welcome) = Member::join(options, Inventory::default())?;
        let (endpoint, senders) = member
            .guard(|member| register(member, &welcome, layout, prepare(&welcome.catalogue)?))?;
        Ok(Self {
            endpoint: Some(endpoint),
            member,
            senders,
            version: 0,
            provider: welcome.provider,
        })
    }

    /// Touches no buffer.
    pub fn next(&mut self, patience: Duration) -> Result<Next> {
        match self.member.poll(patience) {
            _ if self.member.has_ended => Ok(Next::End),
            order => match order? {
                Some(Order::Offer) => Ok(Next::Version(self.version + 1)),
                Some(_) => Err(out_of_turn()),
                None => Ok(Next::NotYet),
            },
        }
    }

    /// Lets the offered version into its buffer, and returns once every receiver has all of it.
    /// After an error that buffer holds a mixture.
    pub fn accept(&mut self) -> Result<u64> {
        let (mut endpoint, version) = (self.endpoint.take(), self.version + 1);
        self.member.guard(|member| {
            let endpoint = endpoint.as_mut().context("the job has failed")?;
            member.send(&Report::Open);
            let Order::Go(_) = member.next()? else { return Err(out_of_turn()) };
            await_bells(member, endpoint, self.senders.clone(), version)?;
            member.send(&Report::Finished);
            await_the_rest(member, endpoint)
        })?;
        (self.endpoint, self.version) = (endpoint, version);
        Ok(version)
    }

    /// For a receiver that waits for something else: fails if the job has.
    pub fn check(&mut self) -> Result<()> {
        self.member.check()
    }

    pub fn leave(self) {
        self.member.leave();
    }

    /// Fails the job.
    pub fn abort(mut self, cause: &str) {
        self.member.abort(cause);
    }
}

fn register(
    member: &mut Member,
    welcome: &Welcome,
    layout: &Layout,
    Holdings { tensors, buffers }: Holdings,
) -> Result<(Endpoint, HashSet<usize>)> {
    tensors.iter().try_for_each(Tensor::check)?;
    layout.check_types(&tensors, &welcome.catalogue)?;
    let (mut endpoint, _) = member.open_endpoint(welcome)?;
    let mut regions = Vec::new();
    for buffer in &buffers {
        let sizes = buffer.iter().map(|memory| memory.length() as u64);
        ensure!(sizes.eq(tensors.iter().map(Tensor::bytes)), "a buffer does not fit the tensors");
        regions.push(buffer.iter().map(|memory| endpoint.expose(memory)).collect::<Result<_>>()?);
    }
    let bell = endpoint.expose(&Memory::zeroed(1)?)?;
    let destination = Destination { address: endpoint.address()?, bell, buffers: regions };
    member.send(&Report::Registered(layout.inventory(&tensors), destination));
    let Order::Start(bytes) = member.next()? else { return Err(out_of_turn()) };
    ensure!(
        bytes.iter().sum::<u64>() == tensors.iter().map(Tensor::bytes).sum::<u64>(),
        "the senders' schedules do not fill its tensors"
    );
    Ok((endpoint, (0..bytes.len()).filter(|&sender| bytes[sender] > 0).collect()))
}

/// A sender rings once all its writes have been delivered. It also notices if they are stuck.
fn await_bells(
    member: &mut Member,
    endpoint: &mut Endpoint,
    mut senders: HashSet<usize>,
    version: u64,
) -> Result<()> {
    let mut completions = Vec::new();
    while !senders.is_empty() {
        endpoint.poll(PATIENCE, &mut completions)?;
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
        member.check_interrupt()?;
        member.check()?;
    }
    Ok(())
}

/// Senders may still lack acknowledgements, which a provider sends only while it is polled.
fn await_the_rest(member: &mut Member, endpoint: &mut Endpoint) -> Result<()> {
    let (mut completions, mut patience) = (Vec::new(), BRIEFLY);
    loop {
        endpoint.poll(Duration::ZERO, &mut completions)?;
        let is_write = |completion| matches!(completion, Completion::Landed(_));
        ensure!(!completions.drain(..).any(is_write), "it got a write that is not in the schedule");
        match member.poll(patience)? {
            Some(Order::Done) => return Ok(()),
            Some(_) => return Err(out_of_turn()),
            None => member.check_interrupt()?,
        }
        patience = (patience + BRIEFLY).min(PATIENCE);
    }
}
