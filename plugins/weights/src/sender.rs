//! A rank that has the weights.

use std::time::Instant;

use anyhow::{Context, Result, ensure};

use crate::control::messages::{Job, Order, Report, Welcome, immediate};
use crate::control::{Member, out_of_turn};
use crate::fabric::Provider;
use crate::launch::Options;
use crate::layout::Layout;
use crate::pipeline::{Pipeline, Step};
use crate::schedule::{Model, Route};
use crate::stage::shared_peaks;
use crate::tensor::Tensor;

pub const DEFAULT_STAGING_MB: u32 = 64;
const MAX_BATCH_BYTES: u64 = 1 << 20;
/// Enough for filling, writing and waiting to overlap.
const LEAST_SLOTS: u64 = 8;

pub struct Sender {
    /// None once the job has failed, so that no write follows.
    pipeline: Option<Pipeline>,
    member: Member,
    sizes: Vec<u64>,
    version: u64,
    pub provider: Provider,
}

impl Sender {
    /// Returns once the whole job has its schedule.
    pub fn join(
        options: &Options,
        tensors: &[Tensor],
        layout: &Layout,
        staging_mb: u32,
    ) -> Result<Self> {
        ensure!(staging_mb > 0, "staging needs at least 1 MB");
        layout.check_for_senders()?;
        tensors.iter().try_for_each(Tensor::check)?;
        let (mut member, welcome) = Member::join(options, layout.inventory(tensors))?;
        let staging_bytes = u64::from(staging_mb) * 1_000_000;
        let pipeline = Some(member.guard(|member| plan(member, &welcome, staging_bytes))?);
        let sizes = tensors.iter().map(Tensor::bytes).collect();
        Ok(Self { pipeline, member, sizes, version: 0, provider: welcome.provider })
    }

    /// Sends the next version, and returns its number once every receiver has all of it. `tensors`
    /// are the values of those that it joined with, in their order.
    pub fn push(&mut self, tensors: &[&[u8]]) -> Result<u64> {
        let sizes = tensors.iter().map(|tensor| tensor.len() as u64);
        ensure!(sizes.eq(self.sizes.iter().copied()), "the tensors have changed in size");
        let (mut pipeline, version) = (self.pipeline.take(), self.version + 1);
        self.member.guard(|member| {
            push(member, pipeline.as_mut().context("the job has failed")?, tensors, version)
        })?;
        (self.pipeline, self.version) = (pipeline, version);
        Ok(version)
    }

    /// Sender 0 thereby ends the job.
    pub fn leave(self) {
        self.member.leave();
    }

    /// Fails the job.
    pub fn abort(mut self, cause: &str) {
        self.member.abort(cause);
    }

    /// For a sender that waits for something else: fails if the job has.
    pub fn check(&mut self) -> Result<()> {
        self.member.check()
    }
}

fn plan(member: &mut Member, welcome: &Welcome, staging_bytes: u64) -> Result<Pipeline> {
    let (endpoint, nic) = member.open_endpoint(welcome)?;
    member.send(&Report::Nic(nic));
    let Order::Plan(Job { senders, receivers, links, destinations }) = member.next()? else {
        return Err(out_of_turn());
    };
    let (model, sender) = (Model::new(&senders, &receivers)?, member.rank.number);
    let batch_bytes = (staging_bytes / LEAST_SLOTS).min(MAX_BATCH_BYTES);
    let route = Route::new(&model, &links, destinations.len(), sender, batch_bytes);
    let pipeline = Pipeline::new(endpoint, route, destinations, sender, staging_bytes)?;
    let shared_blocks = pipeline.route.shared_blocks.clone();
    member.send(&Report::Planned { bytes: pipeline.bytes(), shared_blocks });
    let Order::Start(_) = member.next()? else { return Err(out_of_turn()) };
    Ok(pipeline)
}

fn push(
    member: &mut Member,
    pipeline: &mut Pipeline,
    tensors: &[&[u8]],
    version: u64,
) -> Result<()> {
    member.send(&Report::Ready(shared_peaks(&pipeline.route, tensors)));
    let peaks = match member.next()? {
        Order::Go(peaks) if peaks.len() == pipeline.route.shared_blocks.len() => peaks,
        _ => return Err(out_of_turn()),
    };
    let immediate = immediate(member.rank.number, version);
    let mut last_word = Instant::now();
    // Twice the time, so that a rank that has stopped altogether is named for its silence first.
    pipeline.run(
        &Step { version, immediate, tensors, peaks: &peaks },
        2 * member.timeout,
        || {
            if last_word.elapsed() > member.timeout / 4 {
                last_word = Instant::now();
                member.send(&Report::Working);
            }
            member.check_interrupt()?;
            member.check()
        },
    )?;
    member.send(&Report::Finished);
    let Order::Done = member.next()? else { return Err(out_of_turn()) };
    Ok(())
}
