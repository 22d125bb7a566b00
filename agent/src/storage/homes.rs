//! Shows shared homes beside those that the image or a plugin has put into `/home`.
//!
//! A mount on `/home` would hide the local ones. So the share is mounted elsewhere, and each of its
//! folders is bound into `/home`.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use rigboot_delivery::files;
use rigboot_team::accounts::HOMES;
use tokio::process::Command;

use super::{detach, mount_table, run};

pub const WHOLE_SHARE: &str = "/run/rigboot/storage/homes";
/// This has a file for each home that the service has bound. Other mounts in `/home` are not its own.
const BOUND: &str = "/run/rigboot/storage/bound-homes";
/// The service looks for new homes this often.
pub const PERIOD: Duration = Duration::from_secs(5);

pub fn has_local_ones() -> bool {
    fs::read_dir(HOMES).is_ok_and(|mut entries| entries.next().is_some())
}

/// Returns the names of the homes that are bound.
fn bound() -> Result<BTreeSet<PathBuf>> {
    let shared = mount_table::read()?.into_iter().filter(|mount| mount.is_nfs());
    let names = shared.filter_map(|mount| Some(mount.point.strip_prefix(HOMES).ok()?.to_owned()));
    Ok(names.filter(|name| Path::new(BOUND).join(name).is_file()).collect())
}

/// A shared home covers a local one of the same name.
pub async fn bind_each() -> Result<()> {
    let words = "-mindepth 1 -maxdepth 1 -type d ! -name .* ! -name lost+found -printf %f\\0";
    let names = run(Command::new("find").arg(WHOLE_SHARE).args(words.split(' '))).await?;
    let mut unwanted = bound()?;
    for name in names.split_terminator('\0') {
        if !unwanted.remove(Path::new(name)) {
            let home = Path::new(HOMES).join(name);
            fs::create_dir_all(&home)?;
            let source = Path::new(WHOLE_SHARE).join(name);
            run(Command::new("mount").args(["--no-mtab", "--bind"]).args([source, home])).await?;
            files::replace(Path::new(BOUND).join(name), 0o600, "")?;
        }
    }
    unbind(unwanted).await
}

pub async fn unbind_all() -> Result<()> {
    unbind(bound()?).await
}

async fn unbind(names: BTreeSet<PathBuf>) -> Result<()> {
    for name in names {
        let home = Path::new(HOMES).join(&name);
        detach(&home).await?;
        fs::remove_file(Path::new(BOUND).join(name))?;
        // This fails for a local home, which is not empty.
        let _ = fs::remove_dir(home);
    }
    Ok(())
}
