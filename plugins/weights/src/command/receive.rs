//! `receive` takes versions into a checkpoint until the senders end the job.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use serde_json::json;

use super::checkpoint_files::CheckpointFiles;
use super::{for_rank, layout_in, log_line, print};
use crate::launch::Launch;
use crate::rank::Side;
use crate::receiver::{Receiver, VersionEvent};

const LOCK_RETRY: Duration = Duration::from_millis(10);

#[derive(clap::Args)]
pub struct Arguments {
    /// What this rank holds, best in /dev/shm. If it is missing, the layout makes a file from the
    /// senders' tensors. {rank} stands for this rank's number
    checkpoint: PathBuf,
    /// The layout file, which says which tensors are shards, fused or converted [default: all
    /// tensors are whole and unchanged]
    #[arg(long, value_name = "FILE")]
    layout: Option<PathBuf>,
    /// Keep two files, and make CHECKPOINT a link to the one with the last whole version
    #[arg(long)]
    double_buffer: bool,
    #[command(flatten)]
    launch: Launch,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let options = arguments.launch.resolve(Side::Receiver)?;
    let layout = layout_in(arguments.layout.as_deref())?;
    let path = for_rank(&arguments.checkpoint, options.rank.number);
    let mut checkpoint_files = CheckpointFiles::new(&path, arguments.double_buffer)?;
    let rank = options.rank.number as usize;
    let ranks = options.ranks as usize;
    let mut receiver = Receiver::join(&options, &layout, |model| {
        checkpoint_files.open(|| layout.share(model, rank, ranks))
    })?;
    log_line(&format!("{} of {ranks} receives over {}", options.rank, receiver.provider));
    let outcome = receive(&mut receiver, &checkpoint_files);
    match &outcome {
        Ok(()) => receiver.leave(),
        Err(error) => receiver.abort(&format!("{error:#}")),
    }
    outcome
}

fn receive(receiver: &mut Receiver, checkpoint_files: &CheckpointFiles) -> Result<()> {
    loop {
        let version = match receiver.next(Duration::from_secs(3600))? {
            VersionEvent::Version(version) => version,
            VersionEvent::NotYet => continue,
            VersionEvent::End => return Ok(()),
        };
        let lock = loop {
            if let Some(lock) = checkpoint_files.withdraw(version)? {
                break lock;
            }
            receiver.check()?;
            std::thread::sleep(LOCK_RETRY);
        };
        receiver.accept()?;
        checkpoint_files.publish(version)?;
        drop(lock);
        print(json!({"version": version, "path": checkpoint_files.path.to_string_lossy()}))?;
    }
}
