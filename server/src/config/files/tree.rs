//! Lists `config/files/`, and decides which of its links go to the nodes as links.

use std::fs::{self, Metadata};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::{DIRECTORY, TEMPLATE_ENDING};
use crate::config::leftovers::is_leftover;

const MAX_DEPTH: usize = 20;
const MAX_ENTRIES: usize = 200_000;

pub enum EntryKind {
    Folder(Metadata),
    File(Metadata),
    /// This holds the link's target on the node.
    Link(PathBuf),
    /// This is a pipe, a socket or a device.
    Special,
    Faulty(String),
}

pub struct Entry {
    pub path: PathBuf,
    pub kind: EntryKind,
}

/// Returns each folder before its contents, in name order.
pub fn list(config: &Path) -> Result<Vec<Entry>> {
    let mut entries = Vec::new();
    let top = config.join(DIRECTORY);
    if top.symlink_metadata().is_ok() {
        visit(config, top, 0, None, &mut entries)?;
    }
    Ok(entries)
}

/// `root` is the folder above `path` that stands for a node's `/`.
fn visit(
    config: &Path,
    path: PathBuf,
    depth: usize,
    root: Option<&Path>,
    entries: &mut Vec<Entry>,
) -> Result<()> {
    ensure!(
        entries.len() < MAX_ENTRIES,
        "{} holds over {MAX_ENTRIES} files and folders",
        config.join(DIRECTORY).display()
    );
    let kind = kind_of(config, &path, depth, root);
    let is_folder = matches!(kind, EntryKind::Folder(_));
    entries.push(Entry { path: path.clone(), kind });
    if !is_folder {
        return Ok(());
    }
    let names = fs::read_dir(&path)
        .and_then(|all| all.map(|entry| Ok(entry?.file_name())).collect::<Result<Vec<_>, _>>());
    let mut names = names.with_context(|| format!("cannot list {}", path.display()))?;
    // Hidden files such as `.bashrc` are wanted, but a `.gitignore` would not be meant for `/`.
    let is_of_checkout =
        |name: &[u8]| name.starts_with(b".git") || name == b".idea" || name == b".vscode";
    names.retain(|name| {
        !is_leftover(name) && (root.is_some() || !is_of_checkout(name.as_encoded_bytes()))
    });
    names.sort();
    let is_root = depth == 2 || (depth == 1 && path.ends_with("all"));
    let root = root.or(is_root.then_some(&path));
    names.into_iter().try_for_each(|name| visit(config, path.join(name), depth + 1, root, entries))
}

fn kind_of(config: &Path, path: &Path, depth: usize, root: Option<&Path>) -> EntryKind {
    let status = match path.symlink_metadata() {
        Ok(link) if link.is_symlink() => {
            let target = path.read_link().ok().zip(root);
            match target.and_then(|(target, root)| target_on_node(config, root, path, target)) {
                Some(target) => return EntryKind::Link(target),
                None => path.metadata(),
            }
        }
        status => status,
    };
    match status {
        Ok(file) if file.is_file() => EntryKind::File(file),
        Ok(folder) if folder.is_dir() && depth < MAX_DEPTH => EntryKind::Folder(folder),
        Ok(folder) if folder.is_dir() => {
            EntryKind::Faulty(format!("folders may nest {MAX_DEPTH} deep"))
        }
        Ok(_) => EntryKind::Special,
        Err(error) => EntryKind::Faulty(format!("cannot read it, or what it links to: {error}")),
    }
}

/// Says why a link may not do on a node what the operator expects.
pub fn doubt_about(config: &Path, link: &Path, target: &Path) -> Option<&'static str> {
    const OF_THE_SYSTEM: [&str; 8] =
        ["/bin", "/dev", "/lib", "/proc", "/run", "/sbin", "/sys", "/usr"];
    if target.as_os_str().as_encoded_bytes().ends_with(TEMPLATE_ENDING.as_bytes()) {
        Some("a template has no `.j2` on the node; leave that out of the target")
    } else if target.is_absolute() {
        let is_the_heads =
            link.read_link().is_ok_and(|written| written == target) && link.is_file();
        (is_the_heads && !OF_THE_SYSTEM.iter().any(|folder| target.starts_with(folder))).then_some(
            "the nodes do not get the head's file; for a copy, move that file into config/",
        )
    } else {
        // `ln -s` takes its target as it is typed, and not from the working directory.
        let is_mistyped = !link.exists()
            && [DIRECTORY, "config"].iter().any(|start| target.starts_with(start))
            && config.ancestors().take(2).any(|folder| folder.join(target).exists());
        is_mistyped.then_some("a target is relative to its link; make the link again with `ln -sr`")
    }
}

/// Returns `None` for a link that can only mean a file on the head, and so is followed there.
fn target_on_node(config: &Path, root: &Path, link: &Path, target: PathBuf) -> Option<PathBuf> {
    if link.as_os_str().as_encoded_bytes().ends_with(TEMPLATE_ENDING.as_bytes()) {
        return None;
    }
    if target.is_absolute() {
        let below = |folder: &Path| {
            let spellings = [Some(folder.into()), folder.canonicalize().ok()];
            spellings.into_iter().flatten().find_map(|own| target.strip_prefix(own).ok())
        };
        return match below(root) {
            Some(inside) => Some(Path::new("/").join(inside)),
            None => below(config).is_none().then(|| target.clone()),
        };
    }
    let depth = link.strip_prefix(root).ok()?.components().count() - 1;
    target.components().try_fold(depth, |depth, part| match part {
        Component::ParentDir => depth.checked_sub(1),
        Component::CurDir => Some(depth),
        _ => Some(depth + 1),
    })?;
    Some(target)
}
