//! `receive`: takes versions into a checkpoint until the senders end.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use serde_json::json;

use super::shelf::Shelf;
use super::{for_rank, layout_in, print, tell};
use crate::launch::Launch;
use crate::rank::Side;
use crate::receiver::{Next, Receiver};

const LOCK_RETRY: Duration = Duration::from_millis(10);

#[derive(clap::Args)]
pub struct Arguments {
    /// What this rank holds, best in /dev/shm. If it is missing, the layout makes a file from the
    /// senders' tensors. {rank} stands for this rank's number
    checkpoint: PathBuf,
    /// Says which tensors are shards, fused or converted [default: none is]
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
    let mut shelf = Shelf::new(&path, arguments.double_buffer)?;
    let (rank, ranks) = (options.rank.number as usize, options.ranks as usize);
    let mut receiver =
        Receiver::join(&options, &layout, |model| shelf.open(|| layout.share(model, rank, ranks)))?;
    tell(&format!("{} of {ranks} receives over {}", options.rank, receiver.provider));
    let outcome = receive(&mut receiver, &shelf);
    match &outcome {
        Ok(()) => receiver.leave(),
        Err(error) => receiver.abort(&format!("{error:#}")),
    }
    outcome
}

fn receive(receiver: &mut Receiver, shelf: &Shelf) -> Result<()> {
    loop {
        let version = match receiver.next(Duration::from_secs(3600))? {
            Next::Version(version) => version,
            Next::NotYet => continue,
            Next::End => return Ok(()),
        };
        let lock = loop {
            if let Some(lock) = shelf.withdraw(version)? {
                break lock;
            }
            receiver.check()?;
            std::thread::sleep(LOCK_RETRY);
        };
        receiver.accept()?;
        shelf.publish(version)?;
        drop(lock);
        print(json!({"version": version, "path": shelf.path.to_string_lossy()}))?;
    }
}
