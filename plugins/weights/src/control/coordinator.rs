//! Takes a job through its phases. In each it awaits one report from some of the ranks, and then
//! sends the next message. The caller owns the sockets and the clock.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::messages::{CoordinatorMessage, JobPlan, Join, RankMessage, Welcome};
use crate::copies::{self, Copies};
use crate::rank::Side::{Receiver, Sender};
use crate::rank::{self, MAX_RANKS, Rank, Side};
use crate::schedule::{Links, Model, TensorTable};
use crate::seal::JobSecret;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    Joining,
    Preparing,
    Planning,
    Idle,
    Opening,
    Writing,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Recipients {
    All,
    Side(Side),
    One(Rank),
}

pub type Outgoing = Vec<(Recipients, CoordinatorMessage)>;

/// An error from any method fails the job, and is sent to all ranks.
pub struct Coordinator {
    secret: JobSecret,
    timeout: Duration,
    phase: Phase,
    deadline: Option<Instant>,
    version: u64,
    /// The number of ranks on each side, once a rank of that side has joined.
    counts: [Option<u32>; 2],
    reports: BTreeMap<Rank, RankMessage>,
    left: BTreeSet<Rank>,
    /// The senders that are writing, and when each last said so.
    writers: BTreeMap<Rank, Instant>,
    senders: TensorTable,
    /// The number of tensors that each receiver holds.
    tensor_counts: Vec<usize>,
    copies: Vec<Copies>,
    /// The shared blocks of each sender.
    shared_blocks: Vec<Vec<u32>>,
    /// The peak of each shared block, over all senders.
    peaks: Vec<u32>,
    /// The address at which other machines reach this one.
    pub host: Option<IpAddr>,
}

impl Coordinator {
    pub fn new(secret: JobSecret, timeout: Duration, now: Instant) -> Self {
        Self {
            secret,
            timeout,
            phase: Phase::Joining,
            deadline: Some(now + timeout),
            version: 1,
            counts: [None; 2],
            reports: BTreeMap::new(),
            left: BTreeSet::new(),
            writers: BTreeMap::new(),
            senders: TensorTable::default(),
            tensor_counts: Vec::new(),
            copies: Vec::new(),
            shared_blocks: Vec::new(),
            peaks: Vec::new(),
            host: None,
        }
    }

    fn count(&self, side: Side) -> u32 {
        self.counts[side as usize].unwrap_or(1)
    }

    fn awaited_sides(&self) -> &'static [Side] {
        match self.phase {
            Phase::Idle => &[Sender],
            Phase::Opening => &[Receiver],
            _ => &[Sender, Receiver],
        }
    }

    pub fn has_begun(&self) -> bool {
        self.phase != Phase::Joining
    }

    pub fn check_deadline(&self, now: Instant) -> Result<()> {
        // The limit is doubled, so that a rank that has stopped altogether is named for its silence
        // first.
        let limit = 2 * self.timeout;
        let stuck = self.writers.iter().filter(|&(_, &last_report)| now >= last_report + limit);
        let stuck = rank::list(stuck.map(|(&rank, _)| rank));
        ensure!(stuck.is_empty(), "{stuck} stood still for {limit:?} in version {}", self.version);
        if self.deadline.is_none_or(|deadline| now < deadline) {
            return Ok(());
        }
        let ranks = |&side: &Side| (0..self.count(side)).map(move |number| side.rank(number));
        let awaited = self.awaited_sides().iter().flat_map(ranks);
        let late = rank::list(awaited.filter(|rank| !self.reports.contains_key(rank)));
        let awaited_step = match self.phase {
            Phase::Joining => "join".into(),
            Phase::Preparing => "prepare its tensors".into(),
            Phase::Planning => "plan".into(),
            Phase::Idle => format!("push version {}", self.version),
            Phase::Opening => format!("make room for version {}", self.version),
            Phase::Writing => format!("confirm version {}", self.version),
        };
        bail!("{late} did not {awaited_step} within {:?}", self.timeout)
    }

    pub fn note_disconnect(&self, rank: Rank, loss: &str) -> Result<()> {
        ensure!(self.left.contains(&rank), "{rank} {loss}");
        Ok(())
    }

    pub fn take(&mut self, rank: Rank, report: RankMessage, now: Instant) -> Result<Outgoing> {
        match (self.phase, rank.side, &report) {
            (_, _, RankMessage::Abort(cause)) => bail!("{rank}: {cause}"),
            (Phase::Idle, _, RankMessage::Leave) if self.reports.is_empty() => {
                self.left.insert(rank);
                return Ok(Vec::from_iter(
                    (rank == Rank::HOST).then_some((Recipients::All, CoordinatorMessage::Ended)),
                ));
            }
            (_, _, RankMessage::Leave) => bail!("{rank} left before version {}", self.version),
            (Phase::Joining, _, RankMessage::Join(join)) => self.admit(join)?,
            (Phase::Idle, Sender, RankMessage::Ready { .. }) => {
                let left = rank::list(self.left.iter().copied());
                ensure!(left.is_empty(), "{left} left before version {}", self.version);
                // Training may take any time, so the clock starts with the first push.
                self.deadline.get_or_insert(now + self.timeout);
            }
            (Phase::Writing, Sender, RankMessage::Working) => {
                self.writers.entry(rank).and_modify(|last_report| *last_report = now);
                return Ok(Vec::new());
            }
            // A large model takes long to compare, and long to sync to a disk.
            (Phase::Idle, Sender, RankMessage::Working)
            | (Phase::Writing, Receiver, RankMessage::Working) => {
                self.deadline = self.deadline.map(|_| now + self.timeout);
                return Ok(Vec::new());
            }
            (Phase::Preparing, Sender, RankMessage::Sends { .. })
            | (Phase::Preparing, Receiver, RankMessage::Holds(_))
            | (Phase::Planning, Receiver, RankMessage::Registered(_))
            | (Phase::Planning, Sender, RankMessage::Planned { .. })
            | (Phase::Opening, Receiver, RankMessage::Open)
            | (Phase::Writing, _, RankMessage::Finished) => {}
            _ => bail!("{rank} spoke out of turn"),
        }
        ensure!(self.reports.insert(rank, report).is_none(), "{rank} spoke out of turn");
        if self.writers.remove(&rank).is_some() && self.writers.is_empty() {
            self.deadline = Some(now + self.timeout);
        }
        let awaited: u32 = self.awaited_sides().iter().map(|&side| self.count(side)).sum();
        if self.reports.len() < awaited as usize { Ok(Vec::new()) } else { self.advance(now) }
    }

    fn admit(&mut self, &Join { rank, ranks, .. }: &Join) -> Result<()> {
        let side = rank.side;
        ensure!(rank.number < ranks && ranks <= MAX_RANKS, "{rank} cannot be one of {ranks}");
        let known = *self.counts[side as usize].get_or_insert(ranks);
        ensure!(known == ranks, "{rank} counts {ranks} {side}s, and an earlier one {known}");
        Ok(())
    }

    fn advance(&mut self, now: Instant) -> Result<Outgoing> {
        let reports = std::mem::take(&mut self.reports);
        let (phase, messages) = match self.phase {
            Phase::Joining => (Phase::Preparing, self.welcome(reports)?),
            Phase::Preparing => (Phase::Planning, self.plan(reports)?),
            Phase::Planning => (Phase::Idle, self.start(reports)?),
            Phase::Idle => (Phase::Opening, self.offer(reports)?),
            Phase::Opening => {
                self.writers = (0..self.count(Sender)).map(|n| (Sender.rank(n), now)).collect();
                (Phase::Writing, self.go())
            }
            Phase::Writing => {
                self.version += 1;
                (Phase::Idle, vec![(Recipients::All, CoordinatorMessage::Done)])
            }
        };
        // Writing has no deadline, as long as the senders report that they are working.
        let is_timed = !matches!(phase, Phase::Idle | Phase::Writing);
        self.phase = phase;
        self.deadline = is_timed.then(|| now + self.timeout);
        Ok(messages)
    }

    fn welcome(&mut self, reports: BTreeMap<Rank, RankMessage>) -> Result<Outgoing> {
        let mut common: Option<Vec<_>> = None;
        let mut first_without_rdma = None;
        for (rank, report) in reports {
            let RankMessage::Join(Join { providers, without_rdma, inventory, .. }) = report else {
                continue;
            };
            first_without_rdma =
                first_without_rdma.or(without_rdma.map(|why| format!("{rank}: {why}")));
            let common = common.get_or_insert_with(|| providers.clone());
            let names = Vec::from_iter(common.iter().map(ToString::to_string)).join(" or ");
            common.retain(|provider| providers.contains(provider));
            if common.is_empty() {
                let cause = first_without_rdma.map(|why| format!("; {why}")).unwrap_or_default();
                bail!("{rank} does not use {names}, as the ranks before it do{cause}");
            }
            if rank.side == Sender {
                self.senders.add_sender(inventory)?;
            }
        }
        let provider = *common.unwrap_or_default().first().context("nobody has joined")?;
        let welcome = |other, catalogue| {
            CoordinatorMessage::Welcome(Welcome {
                provider,
                without_rdma: first_without_rdma.clone(),
                secret: self.secret,
                peers: self.count(other),
                host: self.host,
                catalogue,
            })
        };
        Ok(vec![
            (Recipients::Side(Receiver), welcome(Sender, self.senders.catalogue()?)),
            (Recipients::Side(Sender), welcome(Receiver, Vec::new())),
        ])
    }

    fn plan(&mut self, reports: BTreeMap<Rank, RankMessage>) -> Result<Outgoing> {
        let senders = std::mem::take(&mut self.senders);
        let mut receivers = TensorTable::default();
        let mut nics = Vec::new();
        let mut batch_bytes = Vec::new();
        for report in reports.into_values() {
            match report {
                RankMessage::Sends { nic, batch_bytes: limit } => {
                    nics.push(nic);
                    batch_bytes.push(limit);
                }
                RankMessage::Holds(inventory) => {
                    self.tensor_counts.push(inventory.tensors.len());
                    receivers.add_receiver(inventory, &senders)?;
                }
                _ => {}
            }
        }
        let model = Model::new(&senders, &receivers)?;
        self.peaks = vec![0; model.shared_blocks as usize];
        self.copies = model.copies();
        let links = Links::named(nics);
        let receiver_count = self.tensor_counts.len();
        let job = JobPlan { senders, receivers, links, batch_bytes, receiver_count };
        Ok(vec![(Recipients::All, CoordinatorMessage::Plan(job))])
    }

    fn start(&mut self, reports: BTreeMap<Rank, RankMessage>) -> Result<Outgoing> {
        let mut expected = vec![Vec::new(); self.count(Receiver) as usize];
        let mut destinations = Vec::new();
        for (rank, report) in reports {
            match report {
                RankMessage::Planned { bytes, shared_blocks } => {
                    let is_known = |&block: &u32| (block as usize) < self.peaks.len();
                    ensure!(
                        bytes.len() == expected.len() && shared_blocks.iter().all(is_known),
                        "{rank} has planned for another job"
                    );
                    expected.iter_mut().zip(bytes).for_each(|(all, count)| all.push(count));
                    self.shared_blocks.push(shared_blocks);
                }
                RankMessage::Registered(destination) => {
                    let tensors = self.tensor_counts[rank.number as usize];
                    ensure!(
                        destination.inbox_starts.len() == self.count(Sender) as usize
                            && destination.buffers.iter().all(|all| all.len() == tensors),
                        "{rank} has planned for another job"
                    );
                    destinations.push(destination);
                }
                _ => {}
            }
        }
        let expect = |(number, bytes)| {
            (Recipients::One(Receiver.rank(number)), CoordinatorMessage::Expect(bytes))
        };
        let senders = (Recipients::Side(Sender), CoordinatorMessage::WriteTo(destinations));
        Ok((0..).zip(expected).map(expect).chain([senders]).collect())
    }

    fn offer(&mut self, reports: BTreeMap<Rank, RankMessage>) -> Result<Outgoing> {
        self.peaks.fill(0);
        let mut checksums = Vec::new();
        for ((rank, report), blocks) in reports.into_iter().zip(&self.shared_blocks) {
            let RankMessage::Ready { peaks, copies } = report else { continue };
            ensure!(peaks.len() == blocks.len(), "{rank} has planned for another job");
            for (&block, peak) in blocks.iter().zip(peaks) {
                self.peaks[block as usize] = peak.max(self.peaks[block as usize]);
            }
            checksums.push(copies);
        }
        copies::compare(&self.copies, &checksums)?;
        Ok(vec![(Recipients::Side(Receiver), CoordinatorMessage::Offer)])
    }

    fn go(&self) -> Outgoing {
        let go = |(number, blocks): (u32, &Vec<u32>)| {
            let peaks = blocks.iter().map(|&block| self.peaks[block as usize]).collect();
            (Recipients::One(Sender.rank(number)), CoordinatorMessage::Go(peaks))
        };
        let receivers = (Recipients::Side(Receiver), CoordinatorMessage::Go(Vec::new()));
        [receivers].into_iter().chain((0..).zip(&self.shared_blocks).map(go)).collect()
    }
}
