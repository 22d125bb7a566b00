//! Gives root the password that the operator has set for the console. The image's settings for sshd
//! and PAM keep it from working anywhere else.

use std::collections::BTreeMap;
use std::io::{Seek, Write};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use rigboot_formats::command::output_of;
use rigboot_formats::console_password::{SECRET, hash_in};
use rigboot_formats::{Name, node_paths};

/// No password has this hash.
const LOCKED: &str = "*";

/// Call this while the files of the earlier secrets are still there.
pub fn follow(secrets: &BTreeMap<Name, Vec<u8>>) -> Result<()> {
    let had_one = Path::new(node_paths::SECRETS).join(SECRET).exists();
    let hash = secrets.get(&SECRET.parse()?).and_then(|value| hash_in(value).ok());
    let Some(hash) = hash.or(had_one.then_some(LOCKED)) else { return Ok(()) };
    // An argument would show the hash to every user.
    let mut input = tempfile::tempfile_in(node_paths::RUN_DIR)?;
    writeln!(input, "root:{hash}")?;
    input.rewind()?;
    output_of(Command::new("/usr/sbin/chpasswd").arg("--encrypted").stdin(input))
        .context("cannot set the console's password")?;
    Ok(())
}
