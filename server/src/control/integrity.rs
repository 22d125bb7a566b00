//! Reads what the head has stored, again and again, so that damage is found before a node or a
//! restart needs the file. A file that has been written is read again at once.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use rigboot_formats::DataDir;
use rigboot_formats::volume::VersionId;
use rigboot_volumes::store::VolumeStore;
use tokio::task::spawn_blocking;

use super::task::Task;
use crate::clock::Now;
use crate::state::blob_checks::{DAMAGE_LIFE, FileStamp};
use crate::state::faults::{FaultKind, HeadFaults};
use crate::state::integrity::{StoredState, describe_release, volumes};
use crate::state::keys::Keys;
use crate::state::releases::Releases;
use crate::store::integrity::Depth;

/// The files are looked at this often, and read only if they have changed or are due.
const LOOK_PERIOD: Duration = Duration::from_secs(10);
const DAY: Duration = Duration::from_secs(24 * 3600);
/// Volumes can be very large, and nodes verify each piece that they fetch.
const VOLUME_PERIOD: Duration = Duration::from_secs(7 * 24 * 3600);
/// This leaves most of even a hard disk's speed to the nodes.
const BYTES_PER_SECOND: f64 = 30e6;

fn time_to_read(bytes: u64) -> Duration {
    Duration::from_secs_f64(bytes as f64 / BYTES_PER_SECOND)
}

/// A fault is one line, so it names the first finding and counts the others.
fn summary(findings: &[String]) -> Option<String> {
    let (first, others) = findings.split_first()?;
    Some(match others.len() {
        0 => first.clone(),
        count => format!("{first}; `rigboot doctor` lists {count} more"),
    })
}

/// What was found in some files, which had these stamps then.
pub struct Finding {
    stamps: Vec<Option<FileStamp>>,
    at: Instant,
    fault: Option<String>,
}

fn stamps_of(paths: &[std::path::PathBuf]) -> Vec<Option<FileStamp>> {
    paths.iter().map(|path| path.metadata().ok().map(FileStamp::from)).collect()
}

pub struct StateCheck {
    pub data: DataDir,
    pub keys: Arc<Keys>,
    pub faults: Arc<HeadFaults>,
    pub last: Option<Finding>,
}

impl Task for StateCheck {
    const PURPOSE: &str = "check the keys and the database";

    async fn tick(&mut self, now: Now) -> Result<Duration> {
        let data = self.data.clone();
        let mut stamps = stamps_of(&[data.signing_key(), data.tls_key()]);
        // The database changes all the time, so only its loss counts as a change.
        if !data.database().metadata().is_ok_and(|file| file.len() > 0) {
            stamps.push(None);
        }
        let is_due = self.last.as_ref().is_none_or(|last| {
            let period = if last.fault.is_some() { DAMAGE_LIFE } else { DAY };
            last.stamps != stamps || now.instant.duration_since(last.at) >= period
        });
        if is_due {
            let state =
                spawn_blocking(move || StoredState::examine(&data, Depth::Thorough)).await?;
            let fault = match state.and_then(|state| state.require_whole().map(|()| state)) {
                Err(error) => Some(format!("the head could not start again: {error:#}")),
                Ok(state) => (state.signing_key.key() != Some(&self.keys.signing)).then(|| {
                    let path = self.data.signing_key();
                    format!("{} is no longer the key that the head uses", path.display())
                }),
            };
            self.faults.set(FaultKind::DamagedState, fault.clone());
            self.last = Some(Finding { stamps, at: now.instant, fault });
        }
        Ok(LOOK_PERIOD)
    }
}

pub struct ReleaseCheck {
    pub releases: Arc<Releases>,
    pub keys: Arc<Keys>,
    pub faults: Arc<HeadFaults>,
    /// This says for each signature that has been checked whether it is good.
    pub signatures: HashMap<(u32, [u8; 64]), bool>,
}

impl Task for ReleaseCheck {
    const PURPOSE: &str = "check the files of the releases";

    async fn tick(&mut self, _: Now) -> Result<Duration> {
        let (catalog, checks) = (self.releases.catalog(), &self.releases.blob_checks);
        let key = self.keys.public_key();
        checks.retain(|hash| catalog.published(hash).is_some());
        let mut seen = std::collections::HashSet::new();
        let mut damage = HashMap::new();
        let mut findings = Vec::new();
        for release in catalog.releases.values().rev() {
            for blob in release.contents.blobs().filter(|blob| seen.insert(blob.hash)) {
                let (outcome, bytes_read) = checks.open_and_count(blob, DAY).await;
                damage.extend(outcome.err().map(|how| (blob.hash, how)));
                if bytes_read > 0 {
                    tokio::time::sleep(time_to_read(bytes_read)).await;
                }
            }
            let signature = self.signatures.entry((release.number, release.signed.signature.0));
            let is_signed = *signature.or_insert_with(|| release.is_signed_with(&key));
            let key = (!is_signed).then_some(&key);
            findings.extend(describe_release(release, key, &checks.artifacts, &damage));
            // Reading the older releases may take long.
            if !findings.is_empty() && !self.faults.has(FaultKind::DamagedRelease) {
                self.faults.set(FaultKind::DamagedRelease, summary(&findings));
            }
        }
        self.faults.set(FaultKind::DamagedRelease, summary(&findings));
        Ok(LOOK_PERIOD)
    }
}

struct PacedReader(File);

impl Read for PacedReader {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        self.0.read(buffer).inspect(|&count| std::thread::sleep(time_to_read(count as u64)))
    }
}

pub struct VolumeCheck {
    pub data: DataDir,
    pub faults: Arc<HeadFaults>,
    pub last: HashMap<VersionId, Finding>,
}

impl Task for VolumeCheck {
    const PURPOSE: &str = "check the volumes";

    /// Reads at most one version, so that each finding is reported before the next long read.
    async fn tick(&mut self, now: Now) -> Result<Duration> {
        let store = VolumeStore::in_data_dir(&self.data);
        let mut before = std::mem::take(&mut self.last);
        let check = move || {
            let (versions, mut findings) = volumes::all_versions(&store);
            let (mut after, mut has_read) = (HashMap::new(), false);
            for version in versions {
                let id = version.id();
                let stamps = stamps_of(&[store.squashfs_path(&id), store.index_path(&id)]);
                let mut finding = before.remove(&id);
                let is_due = finding.as_ref().is_none_or(|last| {
                    last.stamps != stamps || now.instant.duration_since(last.at) >= VOLUME_PERIOD
                });
                if is_due && !std::mem::replace(&mut has_read, true) {
                    let fault = volumes::describe(&store, &version, |file| Some(PacedReader(file)));
                    finding = Some(Finding { stamps, at: now.instant, fault });
                }
                findings.extend(finding.as_ref().and_then(|own| own.fault.clone()));
                after.extend(finding.map(|finding| (id, finding)));
            }
            (after, findings, has_read)
        };
        let (after, findings, has_read) = spawn_blocking(check).await?;
        self.last = after;
        self.faults.set(FaultKind::DamagedVolume, summary(&findings));
        Ok(if has_read { super::task::USUAL_PERIOD } else { LOOK_PERIOD })
    }
}
