//! A build before it has the build lock. A driver's build holds that lock for many minutes, so a
//! command checks all that it can before it waits.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::Write;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rigboot_delivery::store::Artifacts;
use rigboot_formats::plugin::BuiltPlugin;
use rigboot_formats::text::printable;
use rigboot_formats::{DataDir, Name};

use crate::BuildContext;

/// The directory that holds the init, the agent and the workers.
pub struct Programs(pub PathBuf);

impl Programs {
    pub fn find(&self, name: &str) -> Result<PathBuf> {
        let path = self.0.join(name);
        ensure!(
            name.starts_with("rigboot-") && !name.contains('/') && path.is_file(),
            "Rigboot has no program {name:?} in {}; install all of its programs side by side",
            self.0.display()
        );
        Ok(path)
    }
}

pub struct PendingBuild {
    pub artifacts: Artifacts,
    pub(crate) data: DataDir,
    pub(crate) programs: Programs,
}

impl PendingBuild {
    /// `programs` is the directory that holds the init, the agent and the workers.
    pub fn new(data: impl Into<DataDir>, programs: &Path) -> Self {
        let data: DataDir = data.into();
        Self { artifacts: Artifacts::in_data_dir(&data), data, programs: Programs(programs.into()) }
    }

    fn lock_path(&self) -> PathBuf {
        self.data.cache().join("lock")
    }

    /// Returns what the last holder of the lock has said that it makes, such as `image default`.
    fn under_way(&self) -> String {
        fs::read_to_string(self.lock_path()).unwrap_or_default()
    }

    /// Fails unless the image exists, or the build that is under way makes it.
    pub fn require_image(&self, name: &Name) -> Result<()> {
        if self.under_way() != format!("image {name}") {
            self.artifacts.image(name)?;
        }
        Ok(())
    }

    /// Fails unless each plugin exists, or the build that is under way may make it.
    pub(crate) fn require_dependencies(&self, own: &Name, names: &[Name]) -> Result<()> {
        let (under_way, built) = (self.under_way(), self.artifacts.plugins()?);
        for name in names {
            let exists = built.iter().flat_map(BuiltPlugin::all).any(|one| one.info.name == *name);
            // The name of a part begins with that of its plugin.
            let is_coming = format!("plugin {name}-").starts_with(&format!("{under_way}-"));
            ensure!(exists || is_coming, "plugin {own} depends on {name}; build that first");
        }
        Ok(())
    }

    /// Waits for any other build to end. `makes` names the image or the plugin, if there is just one.
    pub fn lock(self, makes: Option<String>, refresh: bool) -> Result<BuildContext> {
        let cache = self.data.absolute()?.cache();
        // The trees in here hold setuid programs, which other users must not reach.
        fs::create_dir_all(self.data.root())
            .and_then(|()| DirBuilder::new().recursive(true).mode(0o700).create(&cache))
            .with_context(|| {
                format!("cannot create {}; run as root, or set --data", cache.display())
            })?;
        let mut lock = (File::options().create(true).append(true).open(self.lock_path()))
            .with_context(|| format!("cannot write to {}; run as root", cache.display()))?;
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            let other = match printable(&self.under_way(), 100) {
                unknown if unknown.is_empty() => "another build".into(),
                what => format!("the build of {what}"),
            };
            eprintln!("waiting for {other} in {} to end", self.data);
        }
        lock.lock()?;
        lock.set_len(0)?;
        // On a full disk, `release gc` must still get the lock.
        let _ = lock.write_all(makes.unwrap_or_default().as_bytes());
        BuildContext::new(self, lock, refresh)
    }
}
