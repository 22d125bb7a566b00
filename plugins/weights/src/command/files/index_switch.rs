//! Moves a sharded checkpoint to its next version, so that its index names a whole version at every
//! moment.
//!
//! Several files cannot be renamed at once. So a temporary index that names the drafts first takes the
//! index's place. Each draft is then linked to its usual name, and the usual index, which has waited
//! as `INDEX.kept`, comes back.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rigboot_formats::text::TextFile;
use serde_json::Value;

use super::draft::{DRAFT_EXTENSION, Draft, hard_link, names, rename};
use super::open_to_read;
use crate::checkpoint::files_of_index;

fn kept(index: &Path) -> PathBuf {
    index.with_added_extension("kept")
}

/// Returns the temporary index. `usual` is the index as it lies now. Readers see no change yet.
pub fn prepare(index: &Path, usual: &Path) -> Result<Draft> {
    let mut contents: Value = serde_json::from_str(&TextFile::read(usual)?.text)?;
    let files = contents.get_mut("weight_map").and_then(Value::as_object_mut);
    for file in files.into_iter().flat_map(|files| files.values_mut()) {
        *file = format!("{}.{DRAFT_EXTENSION}", file.as_str().unwrap_or_default()).into();
    }
    let mut temporary = Draft::create(index, usual)?;
    (temporary.file.write_all(contents.to_string().as_bytes()))
        .with_context(|| format!("cannot write {}", temporary.path.display()))?;
    hard_link(usual, &kept(index))?;
    Ok(temporary)
}

/// Puts the temporary index in place. The drafts must be whole and synced.
pub fn begin(index: &Path, temporary: &mut Draft, drafts: &mut [Draft]) -> Result<()> {
    let replaced = temporary.replace(index);
    // Even after an error, the drafts must stay if the index names them.
    if names(index, &temporary.file) {
        drafts.iter_mut().try_for_each(Draft::keep)?;
    }
    replaced
}

/// Completes a switch that has begun, in this process or in one that died. A switch that was only
/// prepared is undone.
pub fn finish(index: &Path) -> Result<()> {
    let kept = kept(index);
    if !kept.exists() {
        return Ok(());
    }
    let files = files_of_index(&kept)?;
    let draft_of = |file: &PathBuf| file.with_added_extension(DRAFT_EXTENSION);
    let drafts = BTreeSet::from_iter(files.iter().map(draft_of));
    if !files_of_index(index).is_ok_and(|named| named == drafts) {
        return fs::remove_file(&kept).with_context(|| format!("cannot remove {}", kept.display()));
    }
    for file in &files {
        let draft = draft_of(file);
        if !names(file, &open_to_read(&draft)?) {
            let link = file.with_added_extension("link");
            hard_link(&draft, &link)?;
            rename(&link, file)?;
        }
    }
    rename(&kept, index)?;
    for draft in drafts {
        fs::remove_file(&draft).with_context(|| format!("cannot remove {}", draft.display()))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const INDEX: &str = r#"{"metadata": {}, "weight_map": {"x": "a", "y": "b", "z": "b"}}"#;

    fn versions(index: &Path) -> Vec<String> {
        files_of_index(index)
            .unwrap()
            .iter()
            .map(|file| fs::read_to_string(file).unwrap())
            .collect()
    }

    #[test]
    fn a_switch_that_breaks_off_leaves_one_whole_version_and_is_tidied_up() {
        for (steps, wanted) in [(0, "old"), (1, "new"), (2, "new")] {
            let directory = tempfile::tempdir().unwrap();
            let path = |name: &str| directory.path().join(name);
            let index = path("index.json");
            fs::write(&index, INDEX).unwrap();
            let mut drafts = ["a", "b"].map(|name| {
                fs::write(path(name), "old").unwrap();
                let mut draft = Draft::create(&path(name), &path(name)).unwrap();
                draft.file.write_all(b"new").unwrap();
                draft
            });
            let mut temporary = prepare(&index, &index).unwrap();
            if steps > 0 {
                begin(&index, &mut temporary, &mut drafts).unwrap();
            }
            drop((drafts, temporary));
            if steps > 1 {
                // This lets the first file be linked, and not the second.
                fs::create_dir(path("b.link")).unwrap();
                finish(&index).unwrap_err();
                assert_eq!(fs::read_to_string(path("a")).unwrap(), "new");
                fs::remove_dir(path("b.link")).unwrap();
            }
            assert_eq!(versions(&index), [wanted; 2]);
            finish(&index).unwrap();
            assert_eq!(versions(&index), [wanted; 2]);
            assert_eq!(fs::read_to_string(&index).unwrap(), INDEX);
            assert_eq!(fs::read_dir(&directory).unwrap().count(), 3);
        }
    }
}
