//! Reads the configuration from disk, at the start and whenever it changes.

use std::fs;
use std::os::unix::fs::MetadataExt;

use anyhow::{Result, ensure};
use rigboot_delivery::files;
use rigboot_formats::DataDir;
use rigboot_formats::text::TextFile;

use super::environment::{Environments, SoundScripts};
use super::files::NodeFiles;
use super::loaders::OwnLoaders;
use super::{Config, Findings, HostAddresses, Overrides, authorized_keys};

pub const TEMPLATE: &str = include_str!("template.toml");

/// The configuration directory, and the flags that override it.
pub struct ConfigSource {
    pub(super) data: DataDir,
    pub(super) overrides: Overrides,
    sound_scripts: SoundScripts,
}

impl ConfigSource {
    pub fn new(data: impl Into<DataDir>, overrides: Overrides) -> Self {
        Self { data: data.into(), overrides, sound_scripts: SoundScripts::default() }
    }

    /// Leaves a commented example where there is no configuration yet.
    pub(crate) fn create_if_missing(&self) -> Result<()> {
        if !self.data.settings_file().exists() && !self.data.last_good_config().exists() {
            files::replace(self.data.settings_file(), 0o644, TEMPLATE)?;
            fs::create_dir_all(self.data.config().join("env"))?;
        }
        Ok(())
    }

    /// Fails also if this machine lacks the address of a network.
    pub fn load(&self) -> Result<Config> {
        self.load_from(&self.data, HostAddresses::read()?)?.require_addresses(None)
    }

    /// Reads the configuration of `data`, which is this source's own or a copy of it.
    pub(super) fn load_from(&self, data: &DataDir, host: HostAddresses) -> Result<Config> {
        let directory = data.config();
        let path = data.settings_file();
        let on_disk = path.try_exists()?;
        let settings =
            if on_disk { TextFile::read_plain(&path)? } else { TextFile::decode(&path, b"")? };
        let mut config = Config::parse(&settings, &self.overrides, host)?;
        let chosen = config.nodes.boot_settings().chain([config.boot.clone()]);
        config.own_loaders = OwnLoaders::load(&directory, chosen.filter_map(|own| own.loader))?;
        config.on_disk = on_disk;
        let mut findings = Findings::default();
        config.environments =
            Environments::load(&directory, &config.nodes, &self.sound_scripts, &mut findings)?;
        config.files = NodeFiles::load(&directory, &config.nodes, &mut findings)?;
        if let Some(hook) = &mut config.power.hook {
            *hook = self.data.config().join(&hook);
            if !fs::metadata(&hook).is_ok_and(|file| file.mode() & 0o111 != 0) {
                let hook = hook.display();
                findings
                    .warnings
                    .push(format!("no outlet can be cycled: {hook} is no executable file"));
            }
        }
        config.proof.load_files(&directory)?;
        findings.faults.extend(config.proof.faults(&config.nodes));
        let keys_path = data.authorized_keys();
        if keys_path.exists() {
            config.authorized_keys =
                authorized_keys::parse(&TextFile::read_plain(&keys_path)?, &mut findings)?;
        }
        if config.authorized_keys.is_empty() {
            findings.warnings.push(format!(
                "nobody can log in to the nodes: put an SSH public key into {}",
                keys_path.display()
            ));
        }
        config.findings = findings;
        config.try_on_nodes()?;
        Ok(config)
    }

    /// Loads the configuration that the head starts with. With it comes the fault of the files on
    /// disk, if it is the last good one instead. A network whose address is missing is waited for.
    pub(crate) fn load_at_start(&self) -> Result<(Config, Option<String>)> {
        let host = HostAddresses::read()?;
        let own = self.load_from(&self.data, host.clone());
        let path = self.data.settings_file();
        // A power cut can leave an empty file, which is valid beside the flag `--interface`.
        let is_lost = self.data.lacks_settings();
        let flaw = match &own {
            Err(error) => Some(format!("{error:#}")),
            Ok(_) if is_lost => Some(format!("{} is missing or empty", path.display())),
            Ok(config) => config.require_interface().err().map(|error| error.to_string()),
        };
        // A mistyped range looks like an address that has yet to come, and only the last good
        // configuration tells the two apart.
        let waiting = own.as_ref().map_or(&[][..], |own| &own.waiting);
        let is_better = |last: &Config| flaw.is_some() || last.waiting.len() < waiting.len();
        let fault = flaw.clone().or(waiting.first().map(|first| first.cause.clone()));
        match fault.as_ref().and_then(|_| self.load_last_good(host)).filter(is_better) {
            Some(last) => Ok((last, fault)),
            None => Ok((own?, None)),
        }
    }

    /// Loads the files again, and refuses a change that the running head cannot follow.
    pub(crate) fn reload(&self, running: &Config) -> Result<Config> {
        let config =
            self.load_from(&self.data, running.host_now()?)?.require_addresses(Some(running))?;
        let path = self.data.settings_file();
        ensure!(config.on_disk || !running.on_disk, "{} is missing", path.display());
        if running.require_interface().is_ok() {
            config.require_interface()?;
        }
        let needs_no_restart = config.ports == running.ports
            && config.api.listen == running.api.listen
            && config.proof.concurrency == running.proof.concurrency;
        ensure!(
            needs_no_restart,
            "{}: other ports or concurrency take a restart of the head",
            path.display()
        );
        Ok(config)
    }

    /// Loads the last good configuration, for the addresses that `running` has.
    pub(crate) fn last_good_beside(&self, running: &Config) -> Option<Config> {
        self.load_last_good(running.host_addresses.clone())
    }

    /// Returns the last good configuration anew, if this machine's addresses have changed under it.
    pub(crate) fn follow_addresses(&self, running: &Config) -> Option<Config> {
        let host = running.host_now().ok().filter(|host| *host != running.host_addresses)?;
        self.load_last_good(host)
    }
}

impl Config {
    fn host_now(&self) -> Result<HostAddresses> {
        Ok(HostAddresses::read()?.remembering(&self.interfaces, &self.host_addresses))
    }
}
