//! A rank that has the weights.

use anyhow::{Context, Result, ensure};

use crate::control::messages::{CoordinatorMessage, JobPlan, RankMessage, Welcome};
use crate::control::{CoordinatorClient, out_of_turn};
use crate::copies;
use crate::fabric::Endpoint;
use crate::launch::RankOptions;
use crate::layout::Layout;
use crate::pipeline::{Pipeline, VersionInput};
use crate::schedule::{Model, SendPlan, total_bytes};
use crate::stage::shared_peaks;
use crate::tensor::Tensor;
use crate::transport::Transport;

pub const DEFAULT_STAGING_MB: u32 = 64;
const MAX_BATCH_BYTES: u64 = 1 << 20;
/// A batch of this size stays in a core's cache while it is encrypted or decrypted.
const MAX_ENCRYPTED_BATCH_BYTES: u64 = 1 << 18;
/// This many slots let filling, writing and waiting overlap.
const LEAST_SLOTS: u64 = 8;

pub struct Sender {
    /// This is `None` once the job has failed, so that no write follows.
    pipeline: Option<Pipeline>,
    client: CoordinatorClient,
    sizes: Vec<u64>,
    /// The indices of the tensors that other senders hold too.
    copies: Vec<usize>,
    version: u64,
    pub transport: Transport,
}

impl Sender {
    /// Returns once the whole job has its schedule.
    pub fn join(
        options: &RankOptions,
        tensors: &[Tensor],
        layout: &Layout,
        staging_mb: u32,
    ) -> Result<Self> {
        ensure!(staging_mb > 0, "staging needs at least 1 MB");
        layout.check_for_senders()?;
        tensors.iter().try_for_each(Tensor::check)?;
        let (mut client, welcome) = CoordinatorClient::join(options, layout.inventory(tensors))?;
        let staging_bytes = u64::from(staging_mb) * 1_000_000;
        let (endpoint, transport) = client.guard(|client| client.open_endpoint(&welcome))?;
        let nic = client.nic_name(&transport);
        let (pipeline, copies) =
            client.guard(|client| plan(client, &welcome, endpoint, nic, staging_bytes))?;
        let pipeline = Some(pipeline);
        let sizes = tensors.iter().map(Tensor::bytes).collect();
        Ok(Self { pipeline, client, sizes, copies, version: 0, transport })
    }

    /// Sends the next version, and returns its number once every receiver has all of it. `tensors`
    /// are the values of those that it joined with, in their order.
    pub fn push(&mut self, tensors: &[&[u8]]) -> Result<u64> {
        let sizes = tensors.iter().map(|tensor| tensor.len() as u64);
        ensure!(sizes.eq(self.sizes.iter().copied()), "the tensors have changed in size");
        let mut pipeline = self.pipeline.take();
        let version = self.version + 1;
        self.client.guard(|client| {
            let pipeline = pipeline.as_mut().context("the job has failed")?;
            let copies = Vec::from_iter(self.copies.iter().map(|&index| tensors[index]));
            push(client, pipeline, tensors, &copies, version)
        })?;
        self.pipeline = pipeline;
        self.version = version;
        Ok(version)
    }

    /// Leaves the job. If this is sender 0, that ends the job.
    pub fn leave(self) {
        self.client.leave();
    }

    /// Fails the job.
    pub fn abort(mut self, cause: &str) {
        self.client.abort(cause);
    }

    /// Fails if the job has failed. A sender calls this while it waits for something else.
    pub fn check(&mut self) -> Result<()> {
        self.client.check()
    }
}

/// Also returns the indices of the tensors that other senders hold too.
fn plan(
    client: &mut CoordinatorClient,
    welcome: &Welcome,
    endpoint: Endpoint,
    nic: String,
    staging_bytes: u64,
) -> Result<(Pipeline, Vec<usize>)> {
    let max_bytes =
        if welcome.provider.is_encrypted() { MAX_ENCRYPTED_BATCH_BYTES } else { MAX_BATCH_BYTES };
    let batch_bytes = (staging_bytes / LEAST_SLOTS).min(max_bytes);
    client.send(&RankMessage::Sends { nic, batch_bytes });
    let CoordinatorMessage::Plan(JobPlan { senders, receivers, links, receiver_count, .. }) =
        client.next()?
    else {
        return Err(out_of_turn());
    };
    let model = Model::new(&senders, &receivers)?;
    let sender = client.rank.number;
    let send_plan = SendPlan::new(&model, &links, receiver_count, sender, batch_bytes);
    client.send(&RankMessage::Planned {
        bytes: send_plan.batches.iter().map(|batches| total_bytes(batches)).collect(),
        shared_blocks: send_plan.shared_blocks.clone(),
    });
    let CoordinatorMessage::WriteTo(destinations) = client.next()? else {
        return Err(out_of_turn());
    };
    let pipeline =
        Pipeline::new(endpoint, welcome, send_plan, destinations, sender, staging_bytes)?;
    Ok((pipeline, copies::held_by(&model.copies(), sender)))
}

fn push(
    client: &mut CoordinatorClient,
    pipeline: &mut Pipeline,
    tensors: &[&[u8]],
    copies: &[&[u8]],
    version: u64,
) -> Result<()> {
    let copies = copies::checksums(copies, || client.report_progress())?;
    client.send(&RankMessage::Ready { peaks: shared_peaks(&pipeline.send_plan, tensors), copies });
    let peaks = match client.next()? {
        CoordinatorMessage::Go(peaks) if peaks.len() == pipeline.send_plan.shared_blocks.len() => {
            peaks
        }
        _ => return Err(out_of_turn()),
    };
    // The limit is doubled, so that a rank that has stopped altogether is named for its silence
    // first.
    let limit = 2 * client.timeout;
    let input = VersionInput { version, tensors, peaks: &peaks };
    pipeline.run(&input, limit, || client.report_progress())?;
    client.send(&RankMessage::Finished);
    let CoordinatorMessage::Done = client.next()? else { return Err(out_of_turn()) };
    Ok(())
}
