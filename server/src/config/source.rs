//! Reads the configuration from disk, at the start and whenever it changes.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use rigboot_delivery::files;
use rigboot_formats::DataDir;
use rigboot_formats::text::TextFile;

use super::environment::{self, Environments};
use super::files::{NodeFiles, folders_below, paths_below};
use super::loaders::{self, OwnLoaders};
use super::proof::TABLE_FILE;
use super::rates::RATES_FILE;
use super::{Config, HostAddresses, Overrides, authorized_keys};

pub const TEMPLATE: &str = include_str!("template.toml");

/// The configuration directory, and the flags that override it.
pub struct ConfigSource {
    pub(super) data: DataDir,
    pub(super) overrides: Overrides,
}

impl ConfigSource {
    pub fn new(data: impl Into<DataDir>, overrides: Overrides) -> Self {
        Self { data: data.into(), overrides }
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
        config.environments = Environments::load(&directory, &config.nodes, &mut config.warnings)?;
        config.files = NodeFiles::load(&directory, &config.nodes, &mut config.warnings)?;
        config.try_templates()?;
        if let Some(hook) = &mut config.power.hook {
            *hook = self.data.config().join(&hook);
            if !fs::metadata(&hook).is_ok_and(|file| file.mode() & 0o111 != 0) {
                let hook = hook.display();
                config
                    .warnings
                    .push(format!("no outlet can be cycled: {hook} is no executable file"));
            }
        }
        config.proof.load_files(&directory)?;
        let keys_path = data.authorized_keys();
        if keys_path.exists() {
            config.authorized_keys = authorized_keys::parse(&TextFile::read_plain(&keys_path)?)?;
        }
        if config.authorized_keys.is_empty() {
            config.warnings.push(format!(
                "nobody can log in to the nodes: put an SSH public key into {}",
                keys_path.display()
            ));
        }
        Ok(config)
    }

    /// Lists the files that a load may read. Some of them need not exist.
    pub(super) fn paths(&self) -> impl Iterator<Item = PathBuf> {
        let directory = self.data.config();
        let list = |name: &str| fs::read_dir(directory.join(name)).into_iter().flatten().flatten();
        let mut paths = Vec::from_iter(list(loaders::DIRECTORY).map(|entry| entry.path()));
        for name in environment::DIRECTORIES {
            paths.extend(environment::files_in(&directory.join(name)).unwrap_or_default());
        }
        paths.extend(paths_below(&directory).flatten());
        paths.extend([RATES_FILE, TABLE_FILE].map(|name| directory.join(name)));
        paths.into_iter().chain([self.data.settings_file(), self.data.authorized_keys()])
    }

    /// Returns a number that changes when any file does, or any of this machine's addresses. The
    /// head polls it, because change notifications miss bind mounts and replaced directories.
    pub(crate) fn fingerprint(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        for path in self.paths() {
            let state = fs::metadata(&path)
                .ok()
                .map(|file| (file.ino(), file.len(), file.ctime(), file.ctime_nsec()));
            (path, state).hash(&mut hasher);
        }
        for folder in folders_below(&self.data.config()) {
            fs::metadata(folder).ok().map(|folder| folder.mode()).hash(&mut hasher);
        }
        HostAddresses::read().ok().hash(&mut hasher);
        hasher.finish()
    }

    /// Loads the configuration that the head starts with. With it comes the fault of the files on
    /// disk, if it is the last good one instead. A network whose address is missing is waited for.
    pub(crate) fn load_at_start(&self) -> Result<(Config, Option<String>)> {
        let host = HostAddresses::read()?;
        let own = self.load_from(&self.data, host.clone());
        let path = self.data.settings_file();
        // A power cut can leave an empty file, which is valid beside the flag `--interface`.
        let is_lost = !fs::metadata(&path).is_ok_and(|file| file.len() > 0);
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

#[cfg(test)]
mod tests {
    use rigboot_formats::Name;
    use rigboot_formats::environment::Environment;

    use super::*;
    use crate::config::NodeIdentity;

    fn load(extra: &[(&str, &str)]) -> Result<Config> {
        let data = tempfile::tempdir()?;
        let settings = "[[group]]\nname = 'lab'\n[[node]]\nmac = '02:00:00:00:00:01'\nname = 'one'";
        for (path, text) in [("rigboot.toml", settings)].iter().chain(extra) {
            files::replace(data.path().join("config").join(path), 0o644, text)?;
        }
        ConfigSource::new(data.path(), Overrides::default()).load()
    }

    fn environment_of(config: &Config, mac: &str, group: Name) -> Environment {
        let mac = mac.parse().unwrap();
        let subject = NodeIdentity { mac, name: config.nodes.name_of(mac), group, address: None };
        config.environment_for(&subject).unwrap()
    }

    #[test]
    fn the_narrowest_file_is_placed_and_a_template_is_filled_in() {
        let config = load(&[
            ("env/site.env", "POOL=<a&b>"),
            ("files/all/etc/x.html", "{{ all }}"),
            ("files/all/root/.bashrc", "hidden"),
            ("files/all/root/.bashrc~", "backup"),
            (
                "files/groups/lab/etc/x.html.j2",
                "\u{feff}{{ node }} {{ env.POOL }} {{ env.NO | default(7) }}\r\n",
            ),
            ("files/etc/stray", ""),
        ])
        .unwrap();
        let placed = |group: &str| {
            let placed =
                environment_of(&config, "02:00:00:00:00:01", group.parse().unwrap()).placed;
            Vec::from_iter(placed.iter().map(|file| format!("{}={}", file.path, file.text)))
        };
        assert_eq!(placed("lab"), ["/etc/x.html=one <a&b> 7\n", "/root/.bashrc=hidden"]);
        assert_eq!(placed("default")[0], "/etc/x.html={{ all }}");
        assert!(config.warnings[0].contains("files/etc/stray is ignored"));
    }

    #[test]
    fn a_faulty_template_is_named_with_its_line() {
        for (text, cause) in [
            ("\n{% if %}", "a.j2:2: syntax error"),
            ("\n\n{{ env.POOL }}", "a.j2:3: undefined value"),
            (
                "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}",
                "fuel",
            ),
            ("{% for a in range(2000) %}{{ 'x' * 1000 }}{% endfor %}", "over 1000000 bytes"),
        ] {
            let error = format!("{:#}", load(&[("files/nodes/one/a.j2", text)]).err().unwrap());
            assert!(error.contains(cause), "{error}");
        }
    }

    #[test]
    fn environment_files_apply_from_the_widest_to_the_narrowest() {
        let paths = [
            "env/a.env",
            "env/b.SH",
            "env/groups/Lab.env",
            "env/nodes/02-00-00-00-00-01.sh",
            "env/nodes/one.env",
        ];
        let strays = ["env/notes.txt", "env/groups/other.env", "env/nodes/two.env"];
        let config =
            load(&Vec::from_iter(paths.iter().chain(&strays).rev().map(|path| (*path, "A=1"))))
                .unwrap();
        let names = |mac: &str, group: Name| {
            Vec::from_iter(
                environment_of(&config, mac, group).files.into_iter().map(|file| file.name),
            )
        };
        assert_eq!(names("02:00:00:00:00:01", "lab".parse().unwrap()), paths);
        assert_eq!(names("02:00:00:00:00:02", Name::default()), paths[..2]);
        for stray in strays {
            assert!(
                config
                    .warnings
                    .iter()
                    .any(|warning| warning.contains(&format!("{stray} is ignored")))
            );
        }
    }

    #[test]
    fn no_key_is_a_warning_and_a_private_key_is_refused() {
        assert!(
            load(&[("authorized_keys", "# none\n")]).unwrap().warnings[0]
                .starts_with("nobody can log in")
        );
        let config =
            load(&[("authorized_keys", "\u{feff}restrict ssh-ed25519 AAAAC3 me\r\n")]).unwrap();
        assert_eq!(
            (config.authorized_keys, config.warnings),
            (vec!["restrict ssh-ed25519 AAAAC3 me".into()], vec![])
        );
        let error =
            load(&[("authorized_keys", "\n-----BEGIN OPENSSH PRIVATE KEY-----")]).err().unwrap();
        assert!(error.to_string().contains("authorized_keys:2: not an SSH public key"));
    }
}
