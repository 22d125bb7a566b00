//! What every command starts from.

use std::io::ErrorKind;

use anyhow::{Context as _, Result, bail};
use rigboot_api::{Status, paths};
use rigboot_delivery::client::Endpoint;
use rigboot_formats::DataDir;
use rigboot_image_builder::{BuildContext, PendingBuild};
use serde::Serialize;

use crate::output;

pub struct Context {
    pub data: DataDir,
    pub json: bool,
}

impl Context {
    /// Returns the head's API, without checking that a head is running.
    pub fn api(&self) -> Endpoint {
        // A listed user cannot see into `state/`, and under Compose it is not there at all.
        let own = self.data.api_socket();
        let is_user = !own.exists() && self.data.user_socket().exists();
        Endpoint::Unix(if is_user { self.data.user_socket() } else { own })
    }

    /// Returns the API of the running head, and warns if that head has refused the configuration
    /// on disk.
    pub async fn head(&self) -> Result<Endpoint> {
        let status: Status = match self.api().get(paths::STATUS).await {
            Ok(status) => status,
            Err(error) => match error.downcast_ref().map(std::io::Error::kind) {
                Some(ErrorKind::PermissionDenied) => bail!("{error:#}; run this with sudo"),
                Some(_) => bail!(
                    "no head is serving from {}; start `rigboot serve`, or set --data",
                    self.data
                ),
                None => return Err(error),
            },
        };
        status.faults.iter().for_each(|fault| eprintln!("warning: {fault}"));
        if let Some(fault) = status.config_fault {
            eprintln!("warning: {fault}; the head keeps its last good configuration");
        }
        Ok(self.api())
    }

    /// A build takes the init, the agent and the workers from the directory of this program.
    pub fn pending_build(&self) -> Result<PendingBuild> {
        let program = std::env::current_exe()?;
        let programs = program.parent().context("cannot tell where rigboot is installed")?;
        Ok(PendingBuild::new(&self.data, programs))
    }

    /// Waits for any other build to end. Check the command's arguments before you call this.
    pub fn build_context(&self, refresh: bool) -> Result<BuildContext> {
        self.pending_build()?.lock(None, refresh)
    }

    /// Prints `value` as JSON if `--json` is given, and otherwise prints what `describe` returns.
    pub fn report<T: Serialize>(
        &self,
        value: &T,
        describe: impl FnOnce(&T) -> String,
    ) -> Result<()> {
        output::print(&if self.json {
            serde_json::to_string_pretty(value)?
        } else {
            describe(value)
        })
    }
}
