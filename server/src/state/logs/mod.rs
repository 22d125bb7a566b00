//! Each boot's log, from its firmware's first packet on.

mod corrected_errors;
mod disk;
mod strangers;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::mpsc;
use std::time::{Instant, SystemTime};

use anyhow::Result;
use corrected_errors::{CorrectedErrors, Verdict};
use parking_lot::Mutex;
use rigboot_formats::Mac;
use rigboot_formats::text::printable;

use crate::model::boot::BootNumber;
use crate::throttle::Throttle;

const MAX_LINE_CHARS: usize = 1000;
const BYTES_PER_SECOND: f64 = 10_000.0;
const BURST_BYTES: f64 = 300_000.0;
const MAX_WAITING_WRITES: usize = 2000;

enum LogWrite {
    Append(Mac, BootNumber, String),
    Forget(Mac),
}

struct Budget {
    bytes: f64,
    as_of: Instant,
    dropped_lines: u64,
    corrected_errors: CorrectedErrors,
}

pub struct NodeLogs {
    directory: PathBuf,
    writes: mpsc::SyncSender<LogWrite>,
    budgets: Mutex<HashMap<Mac, Budget>>,
}

impl NodeLogs {
    pub fn open(
        directory: PathBuf,
        is_stranger: impl Fn(Mac) -> bool + Send + 'static,
    ) -> Result<Self> {
        let (writes, queue) = mpsc::sync_channel(MAX_WAITING_WRITES);
        let mut writer = disk::LogWriter::new(directory.clone(), is_stranger);
        let warnings = Throttle::<1>::default();
        std::thread::Builder::new().name("logs".into()).spawn(move || {
            writer.count_strangers();
            for write in queue {
                match write {
                    LogWrite::Forget(mac) => writer.forget(mac),
                    LogWrite::Append(mac, boot, text) => {
                        if let Err(error) = writer.append(mac, boot, &text) {
                            warnings.warn(format_args!("cannot store a node's log: {error}"));
                        }
                    }
                }
            }
        })?;
        Ok(Self { directory, writes, budgets: Mutex::default() })
    }

    /// Lines past the node's budget are counted and dropped.
    pub fn append(&self, mac: Mac, boot: BootNumber, source: &str, text: &str) {
        let now = Instant::now();
        let stamp = humantime::format_rfc3339_seconds(SystemTime::now());
        let mut budgets = self.budgets.lock();
        let budget = budgets.entry(mac).or_insert(Budget {
            bytes: BURST_BYTES,
            as_of: now,
            dropped_lines: 0,
            corrected_errors: CorrectedErrors::default(),
        });
        budget.bytes = BURST_BYTES
            .min(budget.bytes + now.duration_since(budget.as_of).as_secs_f64() * BYTES_PER_SECOND);
        budget.as_of = now;
        let mut kept = String::new();
        for line in text.lines().filter(|line| !line.trim().is_empty()) {
            let (source, line) = match budget.corrected_errors.judge(line, now) {
                Verdict::Keep => (source, line),
                Verdict::Announce => {
                    ("head", "further corrected PCIe errors are left out for ten minutes")
                }
                Verdict::Drop => continue,
            };
            if budget.bytes < 0.0 || kept.len() > 64 << 10 {
                budget.dropped_lines += 1;
                continue;
            }
            let before = kept.len();
            if let count @ 1.. = std::mem::take(&mut budget.dropped_lines) {
                kept += &format!("{stamp} head    {count} lines came too fast, and were dropped\n");
            }
            kept +=
                &format!("{stamp} {source:<7} {}\n", printable(line.trim_end(), MAX_LINE_CHARS));
            budget.bytes -= (kept.len() - before) as f64;
        }
        if !kept.is_empty()
            && let Err(mpsc::TrySendError::Full(LogWrite::Append(.., lost))) =
                self.writes.try_send(LogWrite::Append(mac, boot, kept))
        {
            budget.dropped_lines += lost.lines().count() as u64;
        }
    }

    pub fn forget(&self, mac: Mac) {
        self.budgets.lock().remove(&mac);
        let _ = self.writes.try_send(LogWrite::Forget(mac));
    }

    pub fn read(&self, mac: Mac, boot: BootNumber, offset: u64) -> (String, u64) {
        disk::read(&self.directory, mac, boot, offset)
    }
}
