//! Finds the outputs that a command has left in its directory.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use rigboot_spool::runs::{Assignment, FileName, MAX_RESULT_FILES};

use super::WorkDirectory;

/// Fails if the outputs are over their limits.
pub(super) fn sizes_in(
    directory: &WorkDirectory,
    Assignment { task, order, .. }: &Assignment,
) -> Result<BTreeMap<FileName, u64>> {
    let size_of = |name: FileName| {
        let size = directory.open(name.as_str()).ok()?.metadata().ok()?.len();
        Some((name, size)).filter(|(name, _)| !order.given.contains_key(name))
    };
    let mut sizes = BTreeMap::new();
    for name in task.outputs.keys() {
        ensure!(!directory.has_folder(name), "{name} is a folder; write name = \"{name}/\"");
        sizes.extend(size_of(name.clone()));
    }
    if !task.output_sets.is_empty() {
        for path in directory.paths() {
            let path = path?;
            let text = path.to_string_lossy();
            if task.output_sets.iter().any(|set| set.pattern.matches(&text)) {
                let name = path.to_str().with_context(|| format!("{path:?} is not UTF-8"))?;
                sizes.extend(size_of(name.parse()?));
            }
            if sizes.len() > MAX_RESULT_FILES {
                break;
            }
        }
    }
    task.require_outputs(&sizes)?;
    Ok(sizes)
}
