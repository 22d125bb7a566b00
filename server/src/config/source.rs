//! Reads the configuration from disk, at the start and whenever it changes.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;

use anyhow::{Result, ensure};
use rigboot_delivery::files;
use rigboot_formats::DataDir;
use rigboot_formats::text::TextFile;

use super::environment::{self, Environments};
use super::files::{NodeFiles, folders_below, paths_below};
use super::network::host_addresses;
use super::proof::TABLE_FILE;
use super::rates::RATES_FILE;
use super::{Config, Overrides, authorized_keys};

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
        if !self.data.settings_file().exists() {
            files::replace(self.data.settings_file(), 0o644, TEMPLATE)?;
            fs::create_dir_all(self.data.config().join("env"))?;
        }
        Ok(())
    }

    pub fn load(&self) -> Result<Config> {
        let directory = self.data.config();
        let path = self.data.settings_file();
        let on_disk = path.try_exists()?;
        let settings = if on_disk { TextFile::read(&path)? } else { TextFile::decode(&path, b"")? };
        let mut config = Config::parse(&settings, &self.overrides, host_addresses()?)?;
        config.on_disk = on_disk;
        config.environments = Environments::load(&directory, &config.nodes, &mut config.warnings)?;
        config.files = NodeFiles::load(&directory, &config.nodes, &mut config.warnings)?;
        config.try_templates()?;
        if let Some(hook) = &mut config.power.hook {
            *hook = directory.join(&hook);
            if !fs::metadata(&hook).is_ok_and(|file| file.mode() & 0o111 != 0) {
                let hook = hook.display();
                config
                    .warnings
                    .push(format!("no outlet can be cycled: {hook} is no executable file"));
            }
        }
        config.proof.load_files(&directory)?;
        let keys_path = self.data.authorized_keys();
        if keys_path.exists() {
            config.authorized_keys = authorized_keys::parse(&TextFile::read(&keys_path)?)?;
        }
        if config.authorized_keys.is_empty() {
            config.warnings.push(format!(
                "nobody can log in to the nodes: put an SSH public key into {}",
                keys_path.display()
            ));
        }
        Ok(config)
    }

    /// Returns a number that changes when any file does. The head polls it, because change
    /// notifications miss bind mounts and replaced directories.
    pub(crate) fn fingerprint(&self) -> u64 {
        let directory = self.data.config();
        let mut hasher = DefaultHasher::new();
        let environments = environment::DIRECTORIES
            .iter()
            .flat_map(|name| environment::files_in(&directory.join(name)).unwrap_or_default());
        let for_proofs = [RATES_FILE, TABLE_FILE].map(|name| directory.join(name));
        for path in environments
            .chain(paths_below(&directory).flatten())
            .chain(for_proofs)
            .chain([self.data.settings_file(), self.data.authorized_keys()])
        {
            let state = fs::metadata(&path)
                .ok()
                .map(|file| (file.ino(), file.len(), file.ctime(), file.ctime_nsec()));
            (path, state).hash(&mut hasher);
        }
        for folder in folders_below(&directory) {
            fs::metadata(folder).ok().map(|folder| folder.mode()).hash(&mut hasher);
        }
        hasher.finish()
    }

    /// Loads the files again, and refuses a change that the running head cannot follow.
    pub(crate) fn reload(&self, running: &Config) -> Result<Config> {
        let config = self.load()?;
        ensure!(
            config.on_disk || !running.on_disk,
            "{} is missing",
            self.data.settings_file().display()
        );
        let needs_no_restart = config.interfaces == running.interfaces
            && config.ports == running.ports
            && config.api.listen == running.api.listen
            && config.proof.concurrency == running.proof.concurrency;
        ensure!(
            needs_no_restart,
            "{}: other interfaces, ports or concurrency take a restart of the head",
            self.data.settings_file().display()
        );
        Ok(config)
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
