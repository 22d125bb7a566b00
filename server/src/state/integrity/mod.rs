//! Tells a whole data directory from a new one, and from one that has lost a part.

mod artifacts;
pub mod volumes;

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
pub use artifacts::{describe_release, require_whole_release};
use ed25519_dalek::SigningKey;
use rigboot_delivery::store::Artifacts;
use rigboot_delivery::{drafts, files};
use rigboot_formats::DataDir;

use super::keys::{parse_signing_key, parse_tls_key, public_key_of};
use crate::model::release::StoredRelease;
use crate::store::integrity::{self, Condition, Depth};

pub enum KeyFile<T> {
    Missing,
    Damaged,
    Whole(T),
}

impl<T> KeyFile<T> {
    pub fn read(path: &Path, parse: impl FnOnce(&[u8]) -> Option<T>) -> Result<Self> {
        match fs::read(path) {
            Ok(bytes) => Ok(parse(&bytes).map_or(Self::Damaged, Self::Whole)),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Self::Missing),
            Err(error) => Err(error).with_context(|| format!("cannot read {}", path.display())),
        }
    }

    pub fn key(&self) -> Option<&T> {
        if let Self::Whole(key) = self { Some(key) } else { None }
    }

    /// The words follow the name of the file.
    pub fn fault(&self) -> Option<String> {
        match self {
            Self::Missing => Some("is missing".into()),
            Self::Damaged => Some("is damaged".into()),
            Self::Whole(_) => None,
        }
    }
}

/// What is on the disk of the head's keys and its database.
pub struct StoredState {
    data: DataDir,
    pub database: Condition,
    pub signing_key: KeyFile<SigningKey>,
    pub tls_key: KeyFile<rcgen::KeyPair>,
    /// There are files that a head writes only once it has its keys and its database.
    has_served: bool,
}

impl StoredState {
    pub fn examine(data: &DataDir, depth: Depth) -> Result<Self> {
        let has_logs = fs::read_dir(data.logs()).is_ok_and(|mut logs| logs.next().is_some());
        Ok(Self {
            database: integrity::examine(&data.database(), depth)?,
            signing_key: KeyFile::read(&data.signing_key(), parse_signing_key)?,
            tls_key: KeyFile::read(&data.tls_key(), parse_tls_key)?,
            has_served: has_logs || data.last_good_config().exists() || data.served_mark().exists(),
            data: data.clone(),
        })
    }

    /// Says whether no first start has got to its end. That start makes the database, then the
    /// signing key, and then the TLS key, and it may have been cut off anywhere.
    pub fn is_new(&self) -> bool {
        let is_unused = match (&self.database, &self.signing_key) {
            (Condition::Missing | Condition::Blank, KeyFile::Missing) => true,
            (Condition::Whole { was_used, .. }, KeyFile::Missing | KeyFile::Whole(_)) => !was_used,
            _ => false,
        };
        is_unused && matches!(self.tls_key, KeyFile::Missing) && !self.has_served
    }

    pub fn releases(&self) -> &[StoredRelease] {
        match &self.database {
            Condition::Whole { releases, .. } => releases,
            _ => &[],
        }
    }

    /// One release is enough, since the first release of Rigboot replaced a lost key in silence,
    /// and a site may have gone on from there.
    pub fn belongs_with(&self, key: &SigningKey) -> bool {
        let (releases, key) = (self.releases(), public_key_of(key));
        releases.is_empty() || releases.iter().any(|release| release.is_signed_with(&key))
    }

    pub fn signing_key_fault(&self) -> Option<String> {
        let is_foreign = self.signing_key.key().is_some_and(|key| !self.belongs_with(key));
        let foreign = is_foreign.then(|| "is not the key that signed the releases".into());
        self.signing_key.fault().or(foreign)
    }

    /// Names each file that is lost, with what is wrong with it.
    pub fn losses(&self) -> Vec<String> {
        let faults = [
            (self.data.database(), self.database.fault()),
            (self.data.signing_key(), self.signing_key_fault()),
            (self.data.tls_key(), self.tls_key.fault()),
        ];
        let named = faults.map(|(path, fault)| Some(format!("{} {}", path.display(), fault?)));
        named.into_iter().flatten().collect()
    }

    /// The error names what is lost, and the ways on.
    pub fn require_whole(&self) -> Result<()> {
        let lacks_keys = self.signing_key_fault().or(self.tls_key.fault()).is_some();
        let (flags, cost) = match (lacks_keys, self.database.fault().is_some()) {
            (false, false) => return Ok(()),
            (true, false) => ("--new-keys", "after which the running nodes need a reboot"),
            (false, true) => ("--new-database", "which forgets all nodes, secrets and releases"),
            (true, true) => {
                ("--new-keys --new-database", "which forgets all nodes, secrets and releases")
            }
        };
        bail!(
            "{}; put back what is lost with `rigboot repair --from BACKUP`, or if you have no \
             backup, run `rigboot repair {flags}`, {cost}",
            self.losses().join(", and ")
        )
    }

    /// Reads every file of the releases and of the last builds, and describes what is damaged.
    pub fn damaged_artifacts(&self) -> Vec<String> {
        self.damaged_artifacts_in(&self.data)
    }

    pub fn damaged_artifacts_in(&self, data: &DataDir) -> Vec<String> {
        let key = self.signing_key.key().filter(|key| self.belongs_with(key)).map(public_key_of);
        artifacts::damaged(&Artifacts::in_data_dir(data), self.releases(), key)
    }
}

/// Call this once the head has its keys and its database.
pub fn mark_as_served(data: &DataDir) -> Result<()> {
    if data.served_mark().exists() {
        return Ok(());
    }
    let text = "While this file exists, the head does not start with an empty state/ folder.\n";
    files::replace(data.served_mark(), 0o644, text)
}

/// A head that has lost its configuration goes on with its last good one, which no backup holds.
pub fn has_lost_settings(data: &DataDir) -> bool {
    data.last_good_config().exists() && data.lacks_settings()
}

/// Call this before anything is written, since a restore needs an empty data directory.
pub fn refuse_unfinished_restore(data: &DataDir) -> Result<()> {
    ensure!(
        !data.restore_mark().exists(),
        "a restore into {data} has not finished; run `rigboot restore` again, with the same backup"
    );
    let staging = DataDir::staging_in(&data.state());
    ensure!(
        !staging.root().exists() || data.database().exists(),
        "a restore into {data} has not finished; run `rigboot restore` again, or to start a new \
         head, delete the folder .restoring in config/, artifacts/ and state/"
    );
    Ok(())
}

/// Fails if a head would start with only a part of its state. Otherwise it removes what killed
/// commands have left, among which may be copies of the database.
pub fn admit_head(data: &DataDir) -> Result<()> {
    let state = StoredState::examine(data, Depth::Quick)?;
    if !state.is_new() {
        state.require_whole().context("the head has lost a part of its state")?;
    }
    for part in data.backed_up_parts() {
        let _ = fs::remove_dir_all(DataDir::staging_in(&part).root());
    }
    drafts::sweep(&data.config());
    for folder in [data.state(), data.keys()] {
        drafts::sweep_own(&folder);
    }
    Ok(())
}
