//! Reads a subtask's logs piece by piece, and makes their lines safe for a terminal.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use anyhow::{Result, ensure};
use regex_lite::Regex;
use rigboot_formats::text::printable;
use rigboot_spool::JobDirectory;
use rigboot_spool::logs::LogName;
use serde::{Deserialize, Serialize};

const PIECE_BYTES: u64 = 256 << 10;
const PAGE_BYTES: usize = 1 << 20;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct LogQuery {
    /// Without this, the first subtask that has a log is read.
    pub subtask: Option<u32>,
    pub rank: Option<u32>,
    /// How far each log has been read.
    pub offsets: BTreeMap<LogName, u64>,
    /// A last line without an end is left for a later query, if its run goes on.
    pub waits_for_line_ends: bool,
}

#[derive(Serialize, Deserialize)]
pub struct LogPage {
    /// This is `None` while no subtask has a log.
    pub subtask: Option<u32>,
    pub nodes: u32,
    /// There are none if nothing is new.
    pub pieces: Vec<LogPiece>,
}

#[derive(Serialize, Deserialize)]
pub struct LogPiece {
    pub name: LogName,
    text: String,
    pub end: u64,
}

impl LogQuery {
    pub(crate) fn answer(&self, job: &JobDirectory) -> Result<LogPage> {
        let nodes = job.manifest()?.task.node_count();
        ensure!(
            self.rank.is_none_or(|rank| rank < nodes),
            "the last rank of job {} is {}",
            job.number,
            nodes - 1
        );
        let subtask = self.subtask.or_else(|| job.subtasks_with_logs().first().copied());
        let mut page = LogPage { subtask, nodes, pieces: Vec::new() };
        let Some(subtask) = subtask else { return Ok(page) };
        let (mut size, mut unfinished_run) = (0, None);
        let is_wanted = |name: &LogName| self.rank.is_none_or(|rank| rank == name.rank);
        for name in job.logs_of(subtask).into_iter().filter(is_wanted) {
            if size > PAGE_BYTES || unfinished_run.is_some_and(|run| run != name.run) {
                break;
            }
            let log = job.log(subtask, &name);
            let (mut bytes, mut end) =
                log.read(self.offsets.get(&name).copied().unwrap_or(0), PIECE_BYTES)?;
            let has_more = !log.read(end, 1)?.0.is_empty();
            let may_grow = self.waits_for_line_ends && !job.has_result(name.run);
            let whole_lines =
                bytes.iter().rposition(|byte| b"\r\n".contains(byte)).map(|at| at + 1);
            let length = match whole_lines {
                Some(length) if has_more || may_grow => length,
                None if may_grow && !has_more => 0,
                _ => bytes.len(),
            };
            end -= (bytes.len() - length) as u64;
            bytes.truncate(length);
            size += length;
            unfinished_run = unfinished_run.or(has_more.then_some(name.run));
            if length > 0 {
                page.pieces.push(LogPiece {
                    name,
                    text: String::from_utf8_lossy(&bytes).into(),
                    end,
                });
            }
        }
        Ok(page)
    }
}

impl LogPiece {
    /// Of a progress bar only the last state stays. Colours are dropped, and all else that a
    /// terminal would act on is escaped.
    pub fn lines(&self) -> impl Iterator<Item = String> {
        static STYLES: LazyLock<Option<Regex>> =
            LazyLock::new(|| Regex::new(r"\x1b\[[0-9;]*[mK]").ok());
        self.text.lines().map(|line| {
            let last = line.rsplit('\r').find(|state| !state.is_empty()).unwrap_or_default();
            let styles = STYLES.as_ref().filter(|_| last.contains('\x1b'));
            let plain = styles.map_or(last.into(), |styles| styles.replace_all(last, ""));
            Vec::from_iter(plain.split('\t').map(|cell| printable(cell, usize::MAX))).join("\t")
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn lines_of(text: &str) -> Vec<String> {
        LogPiece { name: "1-0.0.a".parse().unwrap(), text: text.into(), end: 0 }.lines().collect()
    }

    #[test]
    fn lines_read_as_a_terminal_would_show_them() {
        assert_eq!(
            lines_of("\x1b[1;31mred\x1b[0m\ta\r\n\n 1%\r 2%\r\n\x1b]0;title\x07"),
            ["red\ta", "", " 2%", r"\u{1b}]0;title\u{7}"]
        );
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_line_holds_a_control_character_but_tabs(text in "[\x1b\\[m0;K\r\n\t\x07\u{9b}\u{202e}a]{0,16}") {
            let is_harmless = |letter: char| letter == '\t' || !(letter.is_control() || letter == '\u{202e}');
            prop_assert!(lines_of(&text).concat().chars().all(is_harmless));
        }
    }
}
