//! Edits `rigboot.toml` for the operator, and never saves a file that the head would refuse.

use anyhow::{Context, Result, ensure};
use rigboot_delivery::operator_files::EditLock;
use rigboot_formats::text::TextFile;

use super::network::{self, Networks};
use super::nodes::Nodes;
use super::settings_file::SettingsFile;
use super::source::{ConfigSource, TEMPLATE};
use super::{HostAddresses, storage};

impl ConfigSource {
    /// Waits for other edits to end. Call this before reading what will be changed.
    pub fn lock(&self) -> Result<EditLock> {
        EditLock::take(&self.data.config())
    }

    /// Returns the commented example where there is no file yet.
    pub(super) fn settings_to_edit(&self) -> Result<TextFile> {
        let path = self.data.settings_file();
        if path.exists() {
            TextFile::read_plain(&path)
        } else {
            TextFile::decode(&path, TEMPLATE.as_bytes())
        }
    }

    /// The builder's container lacks the head's interfaces, so the networks may not resolve. Then
    /// there are none.
    pub(super) fn networks_if_known(&self, file: &TextFile) -> Result<Networks> {
        let (written, host) = (file.toml::<SettingsFile>()?.network, HostAddresses::read()?);
        Ok(network::resolve(written, &self.overrides, &host, file).unwrap_or_default())
    }

    /// Fails if the nodes, the groups and the mounts do not fit each other.
    pub(super) fn nodes_in(&self, file: &TextFile) -> Result<Nodes> {
        let networks = self.networks_if_known(file)?;
        let written: SettingsFile = file.toml()?;
        let nodes = Nodes::resolve(written.group, written.node, &networks, file)?;
        storage::resolve(written.mount, &nodes, file)?;
        Ok(nodes)
    }

    /// Fails if the head would refuse this text as its `rigboot.toml`.
    pub fn check_settings(&self, text: &str) -> Result<()> {
        let check = || {
            let file = TextFile::decode(&self.data.settings_file(), text.as_bytes())?;
            self.nodes_in(&file).map(drop)
        };
        check().context("rigboot.toml is left as it is, since the head would refuse the result")
    }

    /// Replaces the text that was `before` with `text`.
    pub(super) fn save_settings(&self, lock: &EditLock, before: &str, text: &str) -> Result<()> {
        self.check_settings(text)?;
        let path = self.data.settings_file();
        // A text editor does not take the lock.
        ensure!(
            self.settings_to_edit()?.text == before,
            "{} has been changed meanwhile; run the command again",
            path.display()
        );
        lock.write(&path, 0o644, text.as_bytes())
    }
}

/// Sets a value, and keeps any comment that follows the old value.
pub(super) fn set_text(value: &mut toml_edit::Value, text: &str) {
    let decor = value.decor().clone();
    *value = text.into();
    *value.decor_mut() = decor;
}
