//! Shows shared homes beside those that the image or a plugin has put into `/home`.
//!
//! A mount on `/home` would hide the local ones. So the share is mounted elsewhere, and each of its
//! folders is bound into `/home`.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use rigboot_team::accounts::HOMES;
use tokio::process::Command;

use super::{detach, mount_table, run};

pub const WHOLE_SHARE: &str = "/run/rigboot/storage/homes";
/// The service looks for new homes this often.
pub const PERIOD: Duration = Duration::from_secs(5);

pub fn has_local_ones() -> bool {
    fs::read_dir(HOMES).is_ok_and(|mut entries| entries.next().is_some())
}

fn bound() -> Result<BTreeSet<PathBuf>> {
    let shared = mount_table::read()?.into_iter().filter(|mount| mount.is_nfs());
    let points = shared.map(|mount| mount.point);
    Ok(points.filter(|point| point.parent() == Some(HOMES.as_ref())).collect())
}

/// A shared home covers a local one of the same name.
pub async fn bind_each() -> Result<()> {
    let words = "-mindepth 1 -maxdepth 1 -type d ! -name .* ! -name lost+found -printf %f\\0";
    let names = run(Command::new("find").arg(WHOLE_SHARE).args(words.split(' '))).await?;
    let mut unwanted = bound()?;
    for name in names.split_terminator('\0') {
        let home = Path::new(HOMES).join(name);
        if !unwanted.remove(&home) {
            fs::create_dir_all(&home)?;
            let source = Path::new(WHOLE_SHARE).join(name);
            run(Command::new("mount").args(["--no-mtab", "--bind"]).args([source, home])).await?;
        }
    }
    unbind(unwanted).await
}

pub async fn unbind_all() -> Result<()> {
    unbind(bound()?).await
}

async fn unbind(homes: BTreeSet<PathBuf>) -> Result<()> {
    for home in homes {
        detach(&home).await?;
        // This fails for a local home, which is not empty.
        let _ = fs::remove_dir(home);
    }
    Ok(())
}
