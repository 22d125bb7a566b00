//! What every command starts from.

use std::io::ErrorKind;
use std::path::PathBuf;

use anyhow::{Context as _, Result, bail};
use rigboot_delivery::client::Endpoint;
use rigboot_image_builder::Workshop;
use rigboot_server::api::{self, types::Status};
use serde::Serialize;

use crate::output;

pub struct Context {
    pub data: PathBuf,
    pub json: bool,
}

impl Context {
    pub fn api(&self) -> Endpoint {
        Endpoint::Unix(api::socket_path(&self.data))
    }

    /// The running head. Says so if that is not using the configuration on disk.
    pub async fn head(&self) -> Result<Endpoint> {
        let status: Status = match self.api().get("/api/v1/status").await {
            Ok(status) => status,
            Err(error) => match error.downcast_ref().map(std::io::Error::kind) {
                Some(ErrorKind::PermissionDenied) => bail!("{error:#}; run this with sudo"),
                Some(_) => bail!(
                    "no head is serving from {}; start `rigboot serve`, or set --data",
                    self.data.display()
                ),
                None => return Err(error),
            },
        };
        if let Some(fault) = status.config_fault {
            eprintln!("warning: {fault}; the head keeps its last good configuration");
        }
        Ok(self.api())
    }

    /// The init, the agent and the workers are installed beside this program.
    pub fn workshop(&self, refresh: bool) -> Result<Workshop> {
        let program = std::env::current_exe()?;
        Workshop::open(
            &self.data,
            program.parent().context("cannot tell where rigboot is installed")?,
            refresh,
        )
    }

    /// Prints `value` as JSON if asked to, or else as `describe` has it.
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
