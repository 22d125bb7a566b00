//! `send` pushes each checkpoint as the next version.

use std::io::BufRead;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;

use super::{for_rank, layout_in, log_transport, print};
use crate::checkpoint::Checkpoint;
use crate::launch::Launch;
use crate::rank::Side;
use crate::sender::{DEFAULT_STAGING_MB, Sender};
use crate::tensor::Tensor;

const TICK: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Arguments {
    /// What this rank holds: a safetensors file, an index or their directory. {rank} stands for its
    /// number, and - for the lines of the standard input
    #[arg(required = true, value_name = "CHECKPOINT")]
    checkpoints: Vec<PathBuf>,
    /// The layout file, which says which tensors are shards [default: all tensors are whole]
    #[arg(long, value_name = "FILE")]
    layout: Option<PathBuf>,
    /// The most memory to use for staging buffers
    #[arg(long, value_name = "MB", default_value_t = DEFAULT_STAGING_MB)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    staging_mb: u32,
    #[command(flatten)]
    launch: Launch,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let options = arguments.launch.resolve(Side::Sender)?;
    let layout = layout_in(arguments.layout.as_deref())?;
    let paths = paths(arguments.checkpoints.clone());
    let path = for_rank(&paths.recv().context("no checkpoint was named")??, options.rank.number);
    let first = Checkpoint::read(&path)?;
    let mut sender = Sender::join(&options, &first.tensors, &layout, arguments.staging_mb)?;
    log_transport(&options, "sends", &sender.transport);

    let tensors = first.tensors.clone();
    let outcome = push(&mut sender, first).and_then(|()| {
        loop {
            match paths.recv_timeout(TICK) {
                Ok(path) => push(
                    &mut sender,
                    open_matching(&tensors, &for_rank(&path?, options.rank.number))?,
                )?,
                Err(RecvTimeoutError::Timeout) => sender.check()?,
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
            }
        }
    });
    match &outcome {
        Ok(()) => sender.leave(),
        Err(error) => sender.abort(&format!("{error:#}")),
    }
    outcome
}

/// Yields the paths from a thread, so that a failed job is noticed while the input is silent.
fn paths(named: Vec<PathBuf>) -> mpsc::Receiver<Result<PathBuf>> {
    let (found, paths) = mpsc::channel();
    std::thread::spawn(move || {
        for path in named {
            if path != Path::new("-") {
                found.send(Ok(path)).ok()?;
                continue;
            }
            for path in listed_paths(std::io::stdin().lock()) {
                found.send(path.context("cannot read the standard input")).ok()?;
            }
        }
        Some(())
    });
    paths
}

/// Yields the path on each line that is not blank, as soon as that line is complete.
fn listed_paths(input: impl BufRead) -> impl Iterator<Item = Result<PathBuf>> {
    let paths = input.split(b'\n').map(|line| {
        let line = line?;
        let (text, is_malformed) = encoding_rs::UTF_8.decode_with_bom_removal(&line);
        ensure!(!is_malformed, "it is not UTF-8");
        Ok(PathBuf::from(text.trim()))
    });
    paths.filter(|path| !path.as_ref().is_ok_and(|path| path.as_os_str().is_empty()))
}

/// Opens a checkpoint that must have these tensors.
fn open_matching(first: &[Tensor], path: &Path) -> Result<Checkpoint> {
    let checkpoint = Checkpoint::read(path)?;
    if checkpoint.tensors != first {
        let missing = first.iter().find(|tensor| !checkpoint.tensors.contains(tensor));
        let odd = missing.or_else(|| checkpoint.tensors.iter().find(|t| !first.contains(t)));
        let name = odd.map_or("", |tensor| &tensor.name);
        bail!(
            "{}: tensor {name:?} is not as in the first version; start a new job",
            path.display()
        );
    }
    Ok(checkpoint)
}

fn push(sender: &mut Sender, checkpoint: Checkpoint) -> Result<()> {
    let started = Instant::now();
    let version = sender.push(&checkpoint.values())?;
    print(json!({"version": version, "seconds": started.elapsed().as_secs_f64()}))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_of_paths_may_come_from_a_windows_program() {
        let list = "\u{feff}step 1.safetensors\r\n\r\n  größe/2 \r\nlast";
        let paths = listed_paths(list.as_bytes()).map(Result::unwrap);
        assert!(paths.eq(["step 1.safetensors", "größe/2", "last"].map(PathBuf::from)));
    }

    #[test]
    fn a_line_that_is_not_utf_8_names_no_path() {
        let error = listed_paths(&b"gr\xf6\xdfe\n"[..]).next().unwrap().unwrap_err();
        assert_eq!(error.to_string(), "it is not UTF-8");
    }
}
