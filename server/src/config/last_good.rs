//! A copy of the last configuration that the head accepted. With it the head starts although a file
//! has been broken since.

use std::fs::File;

use anyhow::{Result, ensure};
use rigboot_delivery::files;
use rigboot_formats::DataDir;

use super::files::tree::{Entry, EntryKind};
use super::watch::Listing;
use super::{Config, ConfigSource, Findings, HostAddresses};

impl ConfigSource {
    /// Copies the files, provided that they still have the `fingerprint` under which they passed.
    pub(crate) fn keep_as_last_good(&self, config: &Config, fingerprint: u64) -> Result<()> {
        // An entry that waits for its interface has not been checked yet.
        if !config.on_disk || (!config.waiting.is_empty() && self.data.last_good_config().exists())
        {
            return Ok(());
        }
        files::replace_with(&self.data.last_good_config(), 0o600, |out| {
            let mut archive = tar::Builder::new(std::io::BufWriter::new(out));
            for Entry { path, kind } in Listing::of(&self.data).entries {
                let name = path.strip_prefix(self.data.root())?;
                match kind {
                    // The folders' modes decide which files are private.
                    EntryKind::Folder(_) | EntryKind::File(_) => {
                        archive.append_path_with_name(&path, name)?;
                    }
                    EntryKind::Link(target) => {
                        let mut header = tar::Header::new_gnu();
                        header.set_metadata(&path.symlink_metadata()?);
                        archive.append_link(&mut header, name, target)?;
                    }
                    EntryKind::Special | EntryKind::Faulty(_) => {}
                }
            }
            archive.into_inner()?.into_inner().map_err(|error| error.into_error())?;
            ensure!(Listing::of(&self.data).fingerprint() == fingerprint, "it has changed again");
            Ok(())
        })
    }

    pub(super) fn load_last_good(&self, host: HostAddresses) -> Option<Config> {
        let archive = File::open(self.data.last_good_config()).ok()?;
        let load = || {
            // The disk may be full, and under Compose `/tmp` is read-only.
            let scratch = tempfile::tempdir_in("/dev/shm")?;
            // The private files must stay private in the copy's own folder too.
            std::fs::set_permissions(
                &scratch,
                std::os::unix::fs::PermissionsExt::from_mode(0o700),
            )?;
            tar::Archive::new(archive).unpack(&scratch)?;
            let copy = DataDir::new(&scratch);
            let mut config = self.load_from(&copy, host)?;
            let Findings { warnings, faults } = &mut config.findings;
            for message in warnings.iter_mut().chain(faults) {
                *message = message.replace(&copy.to_string(), &self.data.to_string());
            }
            anyhow::Ok(config)
        };
        let loaded = load().inspect_err(|error| {
            tracing::warn!("the last good configuration cannot be used: {error:#}")
        });
        loaded.ok()
    }
}
