//! Collects the problems that the node's programs have left in files.

use std::fs;
use std::time::Duration;

use rigboot_formats::text::TextFile;
use rigboot_team::node::PROBLEMS;
use tokio::sync::watch;

const POLL: Duration = Duration::from_secs(2);

/// Returns the problems in the order of their names. A hidden file is still being written.
pub fn read() -> Vec<String> {
    let entries = fs::read_dir(PROBLEMS).into_iter().flatten().flatten();
    let finished = entries.filter(|entry| !entry.file_name().to_string_lossy().starts_with('.'));
    let mut paths = Vec::from_iter(finished.map(|entry| entry.path()));
    paths.sort();
    paths.iter().flat_map(|path| TextFile::read(path)).map(|file| file.text.trim().into()).collect()
}

pub async fn watch(problems: watch::Sender<Vec<String>>) {
    loop {
        let now = read();
        problems.send_if_modified(|known| std::mem::replace(known, now) != *known);
        tokio::time::sleep(POLL).await;
    }
}
