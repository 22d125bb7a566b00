//! What editors, file managers and version control leave in a directory.

use std::ffi::OsStr;

const NAMES: &[&str] = &[
    ".bzr",
    ".git",
    ".hg",
    ".ipynb_checkpoints",
    ".jj",
    ".mypy_cache",
    ".ruff_cache",
    ".svn",
    // Vim tries whether it may write to a folder with this name.
    "4913",
    "CVS",
    "Thumbs.db",
    "__MACOSX",
    "__pycache__",
    "desktop.ini",
    "lost+found",
];
const STARTS: &[&str] = &["#", ".#", "._", ".DS_Store", ".~lock.", ".nfs0", ".fuse_hidden"];
const ENDS: &[&str] = &[
    "~",
    ".swp",
    ".swo",
    ".swx",
    ".kate-swp",
    ".save",
    ".bak",
    ".orig",
    ".rej",
    ":Zone.Identifier",
];

pub fn is_leftover(name: &OsStr) -> bool {
    let name = name.to_string_lossy();
    NAMES.contains(&&*name)
        || STARTS.iter().any(|start| name.starts_with(start))
        || ENDS.iter().any(|end| name.ends_with(end))
}
