//! Puts back what a data directory has lost, and keeps all that is whole. Whatever it replaces is
//! moved into a folder in `state/`, and never deleted.

use std::cell::Cell;
use std::fs::{self, DirBuilder, File};
use std::io::Read;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, lchown, symlink};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rigboot_delivery::drafts::DraftFolder;
use rigboot_delivery::files;
use rigboot_delivery::store::{Artifacts, hash_file};
use rigboot_formats::{DataDir, Hash};
use walkdir::WalkDir;

use super::lock_artifacts;
use super::restore::{call_off_orders, examine_unpacked};
use super::unpack::unpack;
use crate::clock::unix_ms;
use crate::state::integrity::{self, StoredState};
use crate::state::keys::{new_signing_key, new_tls_key};
use crate::store;
use crate::store::integrity::{Depth, open_existing};

/// A service manager keeps starting a head that refuses, and each holds the lock for a moment.
const LOCK_ATTEMPTS: u32 = 30;
const LOCK_PAUSE: Duration = Duration::from_millis(100);

/// The parts that the operator agrees to lose.
pub struct Anew {
    pub keys: bool,
    pub database: bool,
}

struct Repair<'a> {
    data: &'a DataDir,
    before: StoredState,
    /// This is `None` while a head is running.
    lock: Option<File>,
    aside: PathBuf,
    has_changed: Cell<bool>,
}

impl<'a> Repair<'a> {
    fn begin(data: &'a DataDir) -> Result<Self> {
        integrity::refuse_unfinished_restore(data)?;
        ensure!(
            data.backed_up_parts().iter().any(|part| part.exists()),
            "{data} holds no head; set --data, or run `rigboot restore`"
        );
        let lock = (DirBuilder::new().recursive(true).mode(0o700).create(data.state()))
            .and_then(|()| File::create(data.head_lock()))
            .with_context(|| format!("cannot write to {}", data.state().display()))?;
        let is_ours = (0..LOCK_ATTEMPTS)
            .any(|_| lock.try_lock().inspect_err(|_| std::thread::sleep(LOCK_PAUSE)).is_ok());
        Ok(Self {
            before: StoredState::examine(data, Depth::Thorough)?,
            lock: is_ours.then_some(lock),
            aside: data.state().join(format!("replaced-{}", unix_ms())),
            has_changed: false.into(),
            data,
        })
    }

    fn require_stopped_head(&self) -> Result<()> {
        ensure!(self.lock.is_some(), "a head is serving from {}; stop it first", self.data);
        Ok(())
    }

    fn say(&self, what: String) {
        self.has_changed.set(true);
        eprintln!("{what}");
    }

    fn move_aside(&self, path: &Path) -> Result<()> {
        if let (Some(name), true) = (path.file_name(), path.exists()) {
            fs::create_dir_all(&self.aside)?;
            fs::rename(path, self.aside.join(name))?;
        }
        Ok(())
    }

    fn put_key(&self, path: &Path, key: &[u8], origin: &str) -> Result<()> {
        if !fs::read(path).is_ok_and(|present| present == key) {
            self.move_aside(path)?;
            files::replace(path, 0o600, key)?;
            self.say(format!("{} is {origin}", path.display()));
        }
        Ok(())
    }

    /// The logs go too, since they are filed under the numbers of the old database's boots.
    fn put_database(&self, mut contents: impl Read, origin: &str) -> Result<()> {
        let data = self.data;
        for path in [data.database(), data.database_log(), data.database_log_index(), data.logs()] {
            self.move_aside(&path)?;
        }
        files::replace_with(&data.database(), 0o600, |out| {
            Ok(std::io::copy(&mut contents, out).map(drop)?)
        })?;
        self.say(format!("{} is {origin}", data.database().display()));
        Ok(())
    }

    /// Copies what has been unpacked below `folder`. Of the configuration, it takes only what is
    /// missing or empty. The two places may lie on different file systems.
    fn put_files(&self, unpacked: &DataDir, folder: &Path, origin: &str) -> Result<()> {
        let is_config = folder == DataDir::relative().config();
        for entry in WalkDir::new(unpacked.root().join(folder)).into_iter().flatten() {
            let path = self.data.root().join(entry.path().strip_prefix(unpacked.root())?);
            let present = path.symlink_metadata().ok();
            if present.is_some_and(|own| own.is_dir() || (is_config && own.len() > 0)) {
                continue;
            }
            let saved = entry.metadata()?;
            if saved.is_dir() {
                fs::create_dir_all(&path)?;
                fs::set_permissions(&path, saved.permissions())?;
                continue;
            } else if saved.is_symlink() {
                symlink(entry.path().read_link()?, &path)?;
            } else {
                files::replace(&path, saved.mode() & 0o777, fs::read(entry.path())?)?;
            }
            self.say(format!("{} is {origin}", path.display()));
        }
        Ok(())
    }

    /// Fails if anything is still lost.
    fn finish(self) -> Result<()> {
        // The head may run as another user than this command. Only root can give files away.
        let owner = fs::metadata(self.data.state())?;
        for entry in WalkDir::new(self.data.state()).into_iter().flatten() {
            let _ = lchown(entry.path(), Some(owner.uid()), Some(owner.gid()));
        }
        if self.aside.exists() {
            let aside = self.aside.display();
            eprintln!("the replaced files are in {aside}; they hold secrets, so delete it in time");
        }
        let after = StoredState::examine(self.data, Depth::Quick)?;
        after.require_whole()?;
        if let damage @ [_, ..] = &after.damaged_artifacts()[..] {
            bail!("the head can start, but {}", damage.join("; and "));
        }
        if !self.has_changed.get() {
            eprintln!("the keys, the database and the releases are whole, so nothing is changed");
        }
        Ok(())
    }
}

pub fn from_backup(data: &DataDir, backup: impl Read) -> Result<()> {
    let repair = Repair::begin(data)?;
    let before = &repair.before;
    let lacks_database = before.database.fault().is_some();
    if lacks_database {
        repair.require_stopped_head()?;
    }
    fs::create_dir_all(data.blobs())?;
    let _excludes_collection = lock_artifacts(data, false)?;
    // Under Compose these two lie on different file systems.
    let drafts = [DraftFolder::new_in(&data.state())?, DraftFolder::new_in(&data.blobs())?];
    let [state, blobs] = drafts.each_ref().map(|draft| DataDir::new(draft.path()));
    let names = DataDir::relative();
    let lacks_settings = data.lacks_settings();
    let manifest_folders =
        [names.image_manifests(), names.plugin_manifests(), names.image_origins()];
    let place = |part: &Path, member: &Path| {
        if part == names.state() {
            (lacks_database || !member.starts_with(names.logs())).then(|| state.root().join(member))
        } else if part == names.config() {
            lacks_settings.then(|| state.root().join(member))
        } else if let Some(folder) = manifest_folders.iter().find(|own| member.starts_with(own)) {
            // A manifest that is absent beside others may have been removed on purpose.
            let is_lost = match fs::read(data.root().join(member)) {
                Ok(text) => serde_json::from_slice::<serde::de::IgnoredAny>(&text).is_err(),
                Err(_) => !data.root().join(folder).exists(),
            };
            is_lost.then(|| state.root().join(member))
        } else {
            let hash: Hash = member.strip_prefix(names.blobs()).ok()?.to_str()?.parse().ok()?;
            let is_whole = hash_file(&data.root().join(member)).is_ok_and(|own| own.hash == hash);
            (!is_whole).then(|| blobs.root().join(member))
        }
    };
    let saved = unpack(backup, place).and_then(|_| examine_unpacked(&state));
    let saved = saved.context("nothing is changed")?;
    let in_force = if lacks_database { &saved } else { before };

    // After `--new-keys`, the releases show that a backup with another key is this head's own.
    let saved_key = saved.signing_key.key().context("the backup has no signing key")?;
    let own_key = before.signing_key.key().filter(|_| before.signing_key_fault().is_none());
    ensure!(
        own_key.map_or(in_force.belongs_with(saved_key), |own| own == saved_key)
            || before.losses().is_empty()
                && in_force.releases().iter().any(|own| {
                    saved.releases().iter().any(|other| other.created_ms == own.created_ms)
                }),
        "nothing is changed: the backup has another signing key than this head; use another \
         backup, or move {} away to take the keys and the database of this one",
        data.state().display()
    );

    let origin = "restored from the backup";
    for folder in manifest_folders.iter().chain([&names.config()]) {
        repair.put_files(&state, folder, origin)?;
    }
    let (present, unpacked) = (Artifacts::in_data_dir(data), Artifacts::in_data_dir(&blobs));
    let released = in_force.releases().iter().flat_map(|release| release.contents.blobs());
    for blob in released.chain(present.blobs_of_last_builds().unwrap_or_default()) {
        if unpacked.verify(blob).is_ok() {
            unpacked.open(blob)?.sync_all()?;
            fs::rename(unpacked.blob_path(blob.hash), present.blob_path(blob.hash))?;
            repair.say(format!("{} is {origin}", present.blob_path(blob.hash).display()));
        }
    }
    // A signing key of another head has most likely come with that head's TLS key.
    if own_key.is_none() || before.tls_key.fault().is_some() {
        repair.put_key(&data.tls_key(), &fs::read(state.tls_key())?, origin)?;
        repair.put_key(&data.signing_key(), &fs::read(state.signing_key())?, origin)?;
        if let (Ok(saved), false) =
            (fs::read(state.api_certificate()), data.api_certificate().exists())
        {
            repair.put_key(&data.api_certificate(), &saved, origin)?;
        }
    }
    if lacks_database {
        call_off_orders(&state)?;
        repair.put_database(File::open(state.database())?, origin)?;
        if state.logs().exists() {
            fs::rename(state.logs(), data.logs())?;
        }
    }
    drop(drafts);
    repair.finish()
}

pub fn without_backup(data: &DataDir, anew: Anew) -> Result<()> {
    let repair = Repair::begin(data)?;
    let before = &repair.before;
    ensure!(!before.is_new(), "no head has served from {data}; set --data");
    let lacks_database = before.database.fault().is_some();
    let lacks_keys = before.signing_key_fault().or(before.tls_key.fault()).is_some();
    if lacks_database && !anew.database || lacks_keys && !anew.keys {
        return before.require_whole().context("nothing is changed");
    }
    if lacks_database || lacks_keys {
        repair.require_stopped_head()?;
    }
    if lacks_database {
        repair.put_database(&store::replacement()?[..], "new, and empty")?;
        eprintln!(
            "no node boots until you run `rigboot release create --promote`; it takes every plugin \
             that is built, unless you name those that you want"
        );
    }
    if before.tls_key.fault().is_some() {
        repair.put_key(&data.tls_key(), &new_tls_key()?, "new")?;
    }
    if before.signing_key.fault().is_some() {
        repair.put_key(&data.signing_key(), &new_signing_key()?, "new")?;
    }
    if before.signing_key_fault().is_some() {
        sign_again(&repair)?;
    }
    if lacks_database || lacks_keys {
        eprintln!("start the head, and then reboot the running nodes, which no longer reach it");
    }
    repair.finish()
}

fn sign_again(repair: &Repair) -> Result<()> {
    let state = StoredState::examine(repair.data, Depth::Quick)?;
    let key = state.signing_key.key().context("there is no signing key")?;
    let mut database = open_existing(&repair.data.database())?;
    let transaction = database.transaction()?;
    // A record that no longer has its hash is damaged, and must not get a good signature.
    for release in state.releases().iter().filter(|release| release.signed.id() == release.id) {
        let signed = release.signed.signed_again(key);
        store::releases::set_signed(&transaction, release.number, &signed)?;
        repair.say(format!("release {} is signed again", release.number));
    }
    transaction.commit()?;
    store::reserve::checkpoint(&database)
}
