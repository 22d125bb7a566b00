//! Marks the results in a delivered `report.json` whose node has since failed a proof as `wrong`.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use rigboot_delivery::files;
use rigboot_formats::Name;
use rigboot_spool::JobDirectory;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

#[derive(Serialize, Deserialize)]
pub struct SuspectMarks {
    subtasks: BTreeMap<Name, Vec<u32>>,
    warnings: Vec<String>,
}

impl SuspectMarks {
    pub fn of(job: &JobDirectory) -> Result<Self> {
        let status = job.status()?;
        Ok(Self { subtasks: job.suspect_results(&status), warnings: status.progress.warnings })
    }

    pub fn is_empty(&self) -> bool {
        self.subtasks.is_empty()
    }

    /// Leaves a report alone that has all its marks.
    pub fn put_into(self, out: &Path) -> Result<()> {
        let path = out.join("report.json");
        if self.is_empty() || !path.exists() {
            return Ok(());
        }
        let before: Map<_, _> = files::read_json(&path)?;
        let mut report = before.clone();
        report.insert("warnings".into(), self.warnings.into());
        for (node, subtasks) in self.subtasks {
            for subtask in subtasks {
                let result =
                    report.get_mut("results").and_then(|all| all.get_mut(subtask.to_string()));
                if let Some(Value::Object(result)) = result {
                    let cause = format!("{node} has since failed a proof as wrong");
                    result.insert("suspect".into(), cause.into());
                }
            }
        }
        if report == before {
            return Ok(());
        }
        files::replace(path, 0o644, serde_json::to_vec_pretty(&report)?)
    }
}
