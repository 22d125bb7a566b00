//! `receive` takes versions into a checkpoint until the senders end the job.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use serde_json::json;

use super::files::{CheckpointFiles, CheckpointName, ReplacedFiles, ReusedFiles};
use super::{for_rank, layout_in, log_transport, print};
use crate::launch::Launch;
use crate::rank::Side;
use crate::receiver::{Receiver, VersionEvent};

#[derive(clap::Args)]
pub struct Arguments {
    /// What this rank holds, best in /dev/shm. If it is missing, the layout makes a file from the
    /// senders' tensors. {rank} stands for this rank's number
    checkpoint: PathBuf,
    /// The layout file, which says which tensors are shards, fused or converted [default: all
    /// tensors are whole and unchanged]
    #[arg(long, value_name = "FILE")]
    layout: Option<PathBuf>,
    /// Overwrite the checkpoint instead of replacing it. This needs no room for a second copy, but a
    /// failure destroys the last version
    #[arg(long, conflicts_with = "double_buffer")]
    in_place: bool,
    /// Write to two files in turn, and make CHECKPOINT a link to the one with the last whole version
    #[arg(long)]
    double_buffer: bool,
    #[command(flatten)]
    launch: Launch,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let options = arguments.launch.resolve(Side::Receiver)?;
    let layout = layout_in(arguments.layout.as_deref())?;
    let path = for_rank(&arguments.checkpoint, options.rank.number);
    let name = CheckpointName::new(&path)?;
    let mut files: Box<dyn CheckpointFiles> = match arguments {
        Arguments { in_place: true, .. } => Box::new(ReusedFiles::in_place(name.clone())),
        Arguments { double_buffer: true, .. } => Box::new(ReusedFiles::double(name.clone())?),
        _ => Box::new(ReplacedFiles::new(name.clone(), options.timeout)),
    };
    let rank = options.rank.number as usize;
    let ranks = options.ranks as usize;
    let mut receiver = Receiver::join(&options, &layout, |model| {
        let held = name.read()?.map(|checkpoint| checkpoint.tensors);
        let mut tensors = held.map_or_else(|| layout.share(model, rank, ranks), Ok)?;
        tensors.sort_by(|a, b| a.name.cmp(&b.name));
        files.open(tensors)
    })?;
    log_transport(&options, "receives", &receiver.transport);
    let outcome = receive(&mut receiver, &*files, &name.path);
    match &outcome {
        Ok(()) => receiver.leave(),
        Err(error) => receiver.abort(&format!("{error:#}")),
    }
    outcome
}

fn receive(receiver: &mut Receiver, files: &dyn CheckpointFiles, path: &Path) -> Result<()> {
    loop {
        let version = match receiver.next(Duration::from_secs(3600))? {
            VersionEvent::Version(version) => version,
            VersionEvent::NotYet => continue,
            VersionEvent::End => return Ok(()),
        };
        let announce = || print(json!({"version": version, "path": path.to_string_lossy()}));
        files.receive(receiver, version, &announce)?;
    }
}
