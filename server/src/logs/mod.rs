//! Each boot's log, from its firmware's first packet on.

mod disk;
pub mod lines;

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::{Instant, SystemTime};

use anyhow::{Context, Result};
use rigboot_formats::Mac;
use rigboot_formats::text::printable;
use tokio::net::UdpSocket;

use crate::Head;
use crate::store::boots::BootNumber;
use crate::throttle::Throttle;

pub const SYSLOG_PORT: u16 = 514;
const MAX_LINE_CHARS: usize = 1000;
const BYTES_PER_SECOND: f64 = 10_000.0;
const BURST_BYTES: f64 = 300_000.0;
const MAX_WAITING_WRITES: usize = 2000;

enum Job {
    Append(Mac, BootNumber, String),
    Forget(Mac),
}

struct Budget {
    bytes: f64,
    as_of: Instant,
    dropped_lines: u64,
}

pub struct Logs {
    directory: PathBuf,
    jobs: mpsc::SyncSender<Job>,
    budgets: Mutex<HashMap<Mac, Budget>>,
}

impl Logs {
    pub fn open(directory: PathBuf) -> Result<Self> {
        let (jobs, queue) = mpsc::sync_channel(MAX_WAITING_WRITES);
        let (mut writer, complaints) =
            (disk::Writer::new(directory.clone()), Throttle::<1>::default());
        std::thread::Builder::new().name("logs".into()).spawn(move || {
            for job in queue {
                match job {
                    Job::Forget(mac) => writer.forget(mac),
                    Job::Append(mac, boot, text) => {
                        if let Err(error) = writer.append(mac, boot, &text) {
                            complaints.warn(format_args!("cannot store a node's log: {error}"));
                        }
                    }
                }
            }
        })?;
        Ok(Self { directory, jobs, budgets: Mutex::default() })
    }

    fn budgets(&self) -> MutexGuard<'_, HashMap<Mac, Budget>> {
        self.budgets.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Lines past the node's budget are counted and dropped.
    pub fn append(&self, mac: Mac, boot: BootNumber, source: &str, text: &str) {
        let (now, stamp) = (Instant::now(), humantime::format_rfc3339_seconds(SystemTime::now()));
        let mut budgets = self.budgets();
        let budget = budgets.entry(mac).or_insert(Budget {
            bytes: BURST_BYTES,
            as_of: now,
            dropped_lines: 0,
        });
        budget.bytes = BURST_BYTES
            .min(budget.bytes + now.duration_since(budget.as_of).as_secs_f64() * BYTES_PER_SECOND);
        budget.as_of = now;
        let mut kept = String::new();
        for line in text.lines().filter(|line| !line.trim().is_empty()) {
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
            && let Err(mpsc::TrySendError::Full(Job::Append(.., lost))) =
                self.jobs.try_send(Job::Append(mac, boot, kept))
        {
            budget.dropped_lines += lost.lines().count() as u64;
        }
    }

    pub fn forget(&self, mac: Mac) {
        self.budgets().remove(&mac);
        let _ = self.jobs.try_send(Job::Forget(mac));
    }

    pub fn read(&self, mac: Mac, boot: BootNumber, offset: u64) -> (String, u64) {
        disk::read(&self.directory, mac, boot, offset)
    }
}

/// Takes datagrams from the addresses of known boots, and drops all others.
pub async fn listen(
    head: Arc<Head>,
    address: (Ipv4Addr, u16),
    source: &'static str,
    read: fn(&[u8]) -> String,
) -> Result<impl Future<Output = ()>> {
    let socket = UdpSocket::bind(address)
        .await
        .with_context(|| format!("cannot take {source} logs on UDP port {}", address.1))?;
    socket2::SockRef::from(&socket).set_recv_buffer_size(4 << 20)?;
    Ok(async move {
        let mut datagram = [0; 1500];
        loop {
            if let Ok((length, SocketAddr::V4(sender))) = socket.recv_from(&mut datagram).await
                && let Some((mac, boot)) = head.roster.boot_at(*sender.ip())
            {
                head.logs.append(mac, boot, source, &read(&datagram[..length]));
            }
        }
    })
}
