//! Moves the records of what the head's services have done for users into the audit log.

use std::time::Duration;

use anyhow::Result;
use rigboot_delivery::files;
use rigboot_formats::text::printable;
use rigboot_team::ServiceDirectory;
use rigboot_team::audit::{AuditRecord, Outcome};

use super::task::{Task, USUAL_PERIOD};
use crate::clock::Now;
use crate::store::{Store, access};

pub struct ServiceAudit {
    pub services: ServiceDirectory,
    pub store: Store,
}

impl Task for ServiceAudit {
    const PURPOSE: &str = "add the records of the head's services to the audit log";

    async fn tick(&mut self, _: Now) -> Result<Duration> {
        for path in self.services.audit_files() {
            match files::read_json(&path) {
                Ok(AuditRecord { at_ms, user, request, outcome }) => {
                    // The log's other entries are HTTP requests.
                    let status = match outcome {
                        Outcome::Done => 200,
                        Outcome::Forbidden => 403,
                        Outcome::Failed => 400,
                    };
                    let (actor, request) = (format!("user {user}"), printable(&request, 500));
                    let add = move |database: &_| {
                        access::audit(database, &actor, &request, status, at_ms)
                    };
                    self.store.run(add).await?;
                }
                Err(error) => tracing::warn!("{error:#}; it is left out of the audit log"),
            }
            std::fs::remove_file(path)?;
        }
        Ok(USUAL_PERIOD)
    }
}
