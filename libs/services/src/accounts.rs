//! Keeps the users' accounts and homes on the head, or in one of its containers.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rigboot_delivery::drafts::DraftFolder;
use rigboot_formats::command::output_of;
use rigboot_formats::{DataDir, QuietLog};
use rigboot_team::accounts::{AUTOMATIC_IDS, Account, Accounts, HOMES};
use rigboot_team::{ServiceDirectory, userdb};

use crate::daemon::POLL;

const SKELETON: &str = "/etc/skel";

/// Follows the head's list of accounts. While the head is away, the accounts stay as they are.
pub async fn follow(data: &DataDir) -> Infallible {
    let services = ServiceDirectory::of(data);
    let mut applied = None;
    let mut log = QuietLog::default();
    loop {
        let step = async {
            let accounts = services.accounts().context("waiting for the head's list of users")?;
            if applied.as_ref() != Some(&accounts) {
                let wanted = accounts.clone();
                applied = None;
                // A lookup may wait for an LDAP server.
                tokio::task::spawn_blocking(move || apply(&wanted)).await??;
                applied = Some(accounts);
            }
            Ok(())
        };
        let has_failed = log.report(step.await).is_none();
        tokio::time::sleep(if has_failed { 5 * POLL } else { POLL }).await;
    }
}

/// A fault of one user's keeps no other user from an account.
fn apply(accounts: &Accounts) -> Result<()> {
    let (accounts, mut faults) = without_heirs(accounts, &home_owners());
    let accounts = &accounts;
    let userdb::Installed { users, clashes } = userdb::install(accounts)?;
    faults.extend(clashes);
    userdb::end_orphaned_processes(accounts)?;
    let homes = users.iter().map(make_home);
    faults.extend(homes.filter_map(Result::err).map(|error| format!("{error:#}")));
    ensure!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(())
}

/// Returns the owner of each folder among the homes, by its name.
fn home_owners() -> BTreeMap<String, u32> {
    let entries = fs::read_dir(HOMES).into_iter().flatten().flatten();
    let owner = |entry: fs::DirEntry| {
        let name = entry.file_name().into_string().ok().filter(|name| !name.starts_with('.'))?;
        Some((name, fs::metadata(entry.path()).ok()?.uid()))
    };
    entries.filter_map(owner).collect()
}

/// Leaves out each new user who would own another's home, and says why. A head that was restored
/// has forgotten the UIDs that it gave out after the backup.
fn without_heirs(accounts: &Accounts, owners: &BTreeMap<String, u32>) -> (Accounts, Vec<String>) {
    let mut kept = accounts.clone();
    let mut faults = Vec::new();
    kept.users.retain(|Account { name, uid, .. }| {
        let is_new = AUTOMATIC_IDS.contains(uid) && owners.get(name.as_str()) != Some(uid);
        let inherited = owners.iter().find(|(_, owner)| is_new && *owner == uid);
        faults.extend(inherited.map(|(other, _)| {
            format!("{name} gets no account, since the UID {uid} owns {HOMES}/{other}; set another `uid`")
        }));
        inherited.is_none()
    });
    (kept, faults)
}

/// An existing home is never changed, since its files may be another person's.
fn make_home(user: &Account) -> Result<()> {
    let home = user.home();
    if !home.try_exists()? {
        // Several services may be at this, and the home appears whole or not at all.
        let draft = DraftFolder::new_in(Path::new(HOMES))?;
        if Path::new(SKELETON).is_dir() {
            output_of(Command::new("cp").args(["-RPT", SKELETON]).arg(draft.path()))?;
        }
        fs::set_permissions(draft.path(), Permissions::from_mode(0o700))?;
        let owner = format!("+{}:+{}", user.uid, user.gid);
        output_of(Command::new("chown").args(["-hR", &owner]).arg(draft.path()))?;
        if let Err(error) = fs::rename(draft.path(), &home) {
            ensure!(home.exists(), "cannot create {}: {error}", home.display());
        }
    }
    let owner = fs::metadata(&home)?.uid();
    ensure!(
        owner == user.uid,
        "{} belongs to the UID {owner}, and {} has {}; move it away, or change its owner",
        home.display(),
        user.name,
        user.uid
    );
    Ok(())
}
