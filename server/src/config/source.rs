//! Reads the configuration from disk, at the start and whenever it changes.

use std::collections::BTreeMap;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use ipnet::Ipv4Net;
use rigboot_delivery::files;
use rigboot_formats::text::TextFile;

use super::environment::{self, Environments};
use super::files::{NodeFiles, paths_below};
use super::{Config, Overrides, proof};

pub const TEMPLATE: &str = include_str!("template.toml");

pub struct Source {
    directory: PathBuf,
    pub(super) overrides: Overrides,
}

impl Source {
    pub fn new(data: &Path, overrides: Overrides) -> Self {
        Self { directory: data.join("config"), overrides }
    }

    pub(super) fn settings_path(&self) -> PathBuf {
        self.directory.join("rigboot.toml")
    }

    fn keys_path(&self) -> PathBuf {
        self.directory.join("authorized_keys")
    }

    /// Leaves a commented example where there is no configuration yet.
    pub(crate) fn create_if_missing(&self) -> Result<()> {
        if !self.settings_path().exists() {
            files::replace(self.settings_path(), 0o644, TEMPLATE)?;
            fs::create_dir_all(self.directory.join("env"))?;
        }
        Ok(())
    }

    pub fn load(&self) -> Result<Config> {
        let path = self.settings_path();
        let on_disk = path.try_exists()?;
        let settings = if on_disk { TextFile::read(&path)? } else { TextFile::decode(&path, b"")? };
        let mut config = Config::parse(&settings, &self.overrides, host_addresses()?)?;
        config.on_disk = on_disk;
        config.environments =
            Environments::load(&self.directory, &config.nodes, &mut config.warnings)?;
        config.files = NodeFiles::load(&self.directory, &config.nodes, &mut config.warnings)?;
        config.try_templates()?;
        if let Some(hook) = &mut config.power.hook {
            *hook = self.directory.join(&hook);
            if !fs::metadata(&hook).is_ok_and(|file| file.mode() & 0o111 != 0) {
                let hook = hook.display();
                config
                    .warnings
                    .push(format!("no outlet can be cycled: {hook} is no executable file"));
            }
        }
        config.proof.load_files(&self.directory)?;
        if self.keys_path().exists() {
            config.authorized_keys = parse_authorized_keys(&TextFile::read(&self.keys_path())?)?;
        }
        if config.authorized_keys.is_empty() {
            let path = self.keys_path();
            config.warnings.push(format!(
                "nobody can log in to the nodes: put an SSH public key into {}",
                path.display()
            ));
        }
        Ok(config)
    }

    /// Changes when any file does. Polling sees through bind mounts and replaced directories.
    pub(crate) fn fingerprint(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        let scripts = environment::DIRECTORIES
            .iter()
            .flat_map(|name| environment::files_in(&self.directory.join(name)).unwrap_or_default());
        let for_proofs =
            [super::RATES_FILE, proof::TABLE_FILE].map(|name| self.directory.join(name));
        for path in scripts
            .chain(paths_below(&self.directory).flatten())
            .chain(for_proofs)
            .chain([self.settings_path(), self.keys_path()])
        {
            let state = fs::metadata(&path)
                .ok()
                .map(|file| (file.ino(), file.len(), file.ctime(), file.ctime_nsec()));
            (path, state).hash(&mut hasher);
        }
        hasher.finish()
    }

    pub(crate) fn reload(&self, running: &Config) -> Result<Config> {
        let config = self.load()?;
        ensure!(
            config.on_disk || !running.on_disk,
            "{} is missing",
            self.settings_path().display()
        );
        let same = config.interfaces == running.interfaces
            && config.ports == running.ports
            && config.api.listen == running.api.listen
            && config.proof.concurrency == running.proof.concurrency;
        ensure!(
            same,
            "{}: other interfaces, ports or concurrency take a restart of the head",
            self.settings_path().display()
        );
        Ok(config)
    }
}

/// Each interface's first IPv4 address.
pub(super) fn host_addresses() -> Result<BTreeMap<String, Ipv4Net>> {
    let mut addresses = BTreeMap::new();
    for entry in nix::ifaddrs::getifaddrs()? {
        let ipv4 = |address: Option<nix::sys::socket::SockaddrStorage>| {
            Some(address?.as_sockaddr_in()?.ip())
        };
        if let (Some(address), Some(mask)) = (ipv4(entry.address), ipv4(entry.netmask)) {
            addresses.entry(entry.interface_name).or_insert(Ipv4Net::with_netmask(address, mask)?);
        }
    }
    Ok(addresses)
}

fn parse_authorized_keys(file: &TextFile) -> Result<Vec<String>> {
    let check = |(number, line): (usize, &str)| {
        // Options may come first, and sshd knows more key types than any library.
        let words = Vec::from_iter(line.split_whitespace());
        let has_key = words.windows(2).any(|pair| {
            ["ssh-", "ecdsa-", "sk-"].iter().any(|kind| pair[0].starts_with(kind))
                && pair[1].starts_with("AAAA")
        });
        ensure!(
            has_key,
            file.error_on_line(number, "not an SSH public key; paste the one line of a *.pub file")
        );
        Ok(line.to_owned())
    };
    file.content_lines().map(check).collect()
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
        Source::new(data.path(), Overrides::default()).load()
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
