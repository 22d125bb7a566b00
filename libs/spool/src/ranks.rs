//! Makes one result of what the nodes of a run return.

use anyhow::Result;
use rigboot_delivery::files;

use crate::JobDirectory;
use crate::runs::{RunId, RunOutcome, RunResult};

/// Puts the nodes' files into one tree. A file that clashes with one of a lower rank goes below
/// `rank-N/`, so that none is lost.
fn combine(mut whole: RunResult, others: Vec<RunResult>) -> Result<RunResult> {
    for (RunResult { node, exit, files, .. }, rank) in others.into_iter().zip(1..) {
        whole.exit.cpu_seconds += exit.cpu_seconds;
        whole.peers.push(node);
        for (mut name, blob) in files {
            while whole.files.get(&name) != Some(&blob) {
                let text = name.as_str();
                let folder = format!("{text}/");
                let is_file = |(end, _)| {
                    text[..end].parse().is_ok_and(|above| whole.files.contains_key(&above))
                };
                let mut later = whole.files.range(name.clone()..).map(|(other, _)| other.as_str());
                let clashes = text.match_indices('/').any(is_file)
                    || (later.by_ref().take_while(|other| other.starts_with(text)))
                        .any(|other| other == text || other.starts_with(&folder));
                match clashes {
                    true => name = format!("rank-{rank}/{name}").parse()?,
                    false => drop(whole.files.insert(name.clone(), blob)),
                }
            }
        }
    }
    Ok(whole)
}

impl JobDirectory {
    /// Stores what one of a run's `nodes` has returned. The run ends with its first failure, or
    /// when all its nodes have succeeded.
    pub fn put_part(&self, run: RunId, rank: u32, nodes: u32, mut part: RunResult) -> Result<()> {
        if nodes > 1 && part.exit.failure.is_none() {
            let path = |rank| self.path(&format!("results/{run}.rank-{rank}"));
            self.sync_files()?;
            files::replace(path(rank), 0o644, serde_json::to_vec(&part)?)?;
            // Each node looks after it has written, so the last one finds them all.
            if !(0..nodes).all(|rank| path(rank).exists()) {
                return Ok(());
            }
            let others = (1..nodes).map(|rank| files::read_json(path(rank)));
            match combine(files::read_json(path(0))?, others.collect::<Result<_>>()?) {
                Ok(whole) => part = whole,
                Err(error) => part.exit.failure = Some(format!("{error:#}")),
            }
        }
        self.put_result(run, &RunOutcome::Ended(part))
    }
}

#[cfg(test)]
mod tests {
    use rigboot_formats::{Blob, Hash};

    use super::*;
    use crate::Spool;
    use crate::runs::RunExit;

    fn part(node: &str, files: &[(&str, u64)]) -> RunResult {
        let file = |&(name, size): &(&str, u64)| {
            (name.parse().unwrap(), Blob { hash: Hash::of(b""), size })
        };
        RunResult {
            node: node.parse().unwrap(),
            exit: RunExit { cpu_seconds: 1.0, ..RunExit::default() },
            files: files.iter().map(file).collect(),
            peers: Vec::new(),
        }
    }

    #[test]
    fn a_run_ends_with_its_last_node_or_its_first_failure_and_no_file_is_lost() {
        let directory = tempfile::tempdir().unwrap();
        let job = Spool::at(directory.path().into()).create_job().unwrap();
        let [good, bad] = [0, 1].map(|index| RunId { batch: 1, index });
        let second = part("b", &[("same", 1), ("own", 3), ("x", 1), ("y/z", 1), ("b", 1)]);
        job.put_part(good, 1, 2, second).unwrap();
        assert!(job.ended_runs().is_empty());
        let first = part("a", &[("same", 1), ("own", 2), ("x.1", 1), ("x/y", 1), ("y", 1)]);
        job.put_part(good, 0, 2, first).unwrap();
        let RunOutcome::Ended(whole) = job.result(good).unwrap() else { panic!() };
        assert_eq!(
            Vec::from_iter(whole.files.keys().map(|name| name.as_str())).join(" "),
            "b own rank-1/own rank-1/x rank-1/y/z same x.1 x/y y"
        );
        assert_eq!((whole.node.as_str(), whole.peers[0].as_str()), ("a", "b"));
        assert_eq!(whole.exit.cpu_seconds, 2.0);

        let mut failed = part("b", &[]);
        failed.exit.failure = Some("it crashed".into());
        job.put_part(bad, 1, 2, failed.clone()).unwrap();
        job.put_part(bad, 0, 2, part("a", &[])).unwrap();
        assert_eq!(job.result(bad).unwrap(), RunOutcome::Ended(failed));
    }
}
