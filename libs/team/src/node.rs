//! What a node gets from the head about users and storage, and how it reports trouble with them.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use anyhow::Result;
use rigboot_delivery::files;
use serde::{Deserialize, Serialize};

use crate::accounts::Accounts;
use crate::storage::NodeStorage;

pub const TEAM_PATH: &str = "/node/v1/team";
/// Each file in here says in one line why the node is unfit for jobs. The agent reports them all.
pub const PROBLEMS: &str = "/run/rigboot/problems";

/// Unlike the node's other settings, these follow the configuration without `rigboot node apply`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct TeamSettings {
    pub accounts: Accounts,
    pub storage: NodeStorage,
}

/// Reports the problem of this name, or withdraws it if there is no `cause`.
pub fn set_problem(name: &str, cause: Option<&str>) -> Result<()> {
    let path = Path::new(PROBLEMS).join(name);
    match cause {
        Some(cause) => files::replace(path, 0o644, cause),
        None => match fs::remove_file(path) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
            _ => Ok(()),
        },
    }
}
