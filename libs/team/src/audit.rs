//! What the services have done for users. Each record waits in a file until the head has put it
//! into its audit log, so none is lost while the head is away.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, chown};
use std::path::PathBuf;

use anyhow::Result;
use rigboot_delivery::files;
use rigboot_formats::{Hex, unix_ms};
use serde::{Deserialize, Serialize};

use crate::ServiceDirectory;
use crate::accounts::AccountName;

const FOLDER: &str = "audit";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Done,
    /// The user had no right to it.
    Forbidden,
    Failed,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct AuditRecord {
    pub at_ms: u64,
    pub user: AccountName,
    /// The command's words, such as `volume remove torch`.
    pub request: String,
    pub outcome: Outcome,
}

impl ServiceDirectory {
    pub fn audit(&self, user: &AccountName, request: &str, outcome: Outcome) -> Result<()> {
        let folder = self.path(FOLDER);
        if DirBuilder::new().mode(0o700).create(&folder).is_ok() {
            // The head's user must be able to remove what root writes here.
            chown(&folder, Some(fs::metadata(self.path(""))?.uid()), None)?;
        }
        let at_ms = unix_ms();
        let record = AuditRecord { at_ms, user: user.clone(), request: request.into(), outcome };
        let name = format!("{at_ms:015}-{}.json", Hex::<8>::random()?);
        files::replace(folder.join(name), 0o644, serde_json::to_vec(&record)?)
    }

    /// Returns the files of the waiting records, oldest first.
    pub fn audit_files(&self) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.path(FOLDER)).into_iter().flatten().flatten();
        let mut paths = Vec::from_iter(entries.map(|entry| entry.path()));
        paths.retain(|path| path.extension().is_some_and(|extension| extension == "json"));
        paths.sort();
        paths
    }
}
