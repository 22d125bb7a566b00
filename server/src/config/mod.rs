//! The operator's `config/` directory, checked as a whole.
//!
//! `docs/reference/configuration.md` lists the keys, and is generated from the types in here.

mod authorized_keys;
mod boot;
mod calibration;
mod disk_name;
mod edit;
mod environment;
mod files;
mod findings;
mod gpu_model;
mod health;
mod host_addresses;
mod interfaces;
mod last_good;
mod leftovers;
mod loaders;
mod mac_list;
mod matching;
mod network;
mod node_entries;
mod node_list;
mod nodes;
mod peers;
mod ports;
mod power;
mod proof;
mod rates;
#[cfg(test)]
mod reference;
mod rename;
mod scope;
mod settings_file;
mod source;
mod storage;
#[cfg(test)]
mod tests_of_files;
mod trials;
mod tuning;
mod users;
mod volumes;
mod watch;

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Result, bail};
pub use boot::{BootSettings, USUAL_LINK_MBIT};
pub use calibration::{Calibration, SavedCalibration};
use environment::Environments;
use files::NodeFiles;
pub use files::renderer::{RENDERER_ARGUMENT, render_templates};
pub(crate) use files::tree;
pub use findings::Findings;
pub(crate) use findings::{require_no_new_faults, summarise_faults};
use health::HealthSettings;
pub use host_addresses::{HostAddresses, Interface};
pub use loaders::Loader;
use loaders::OwnLoaders;
pub use matching::NodeAttributes;
use network::Networks;
pub use network::{AddressRange, Network};
pub use node_list::NodeList;
pub use nodes::{GroupMembership, Nodes};
use ports::ApiSettings;
pub use ports::Ports;
use power::PowerSettings;
pub use power::Recovery;
pub use proof::ProofSettings;
pub use rates::RATES_FILE;
pub use rename::Renaming;
use rigboot_formats::environment::{Environment, PlacedFile};
use rigboot_formats::text::TextFile;
pub(crate) use scope::NodeIdentity;
use scope::Scope;
use settings_file::SettingsFile;
pub use source::ConfigSource;
pub use tuning::tuning_of;
pub use users::UserEntry;
pub(crate) use watch::Watcher;

use crate::model::group_use::GroupUse;

/// The flags of `rigboot serve`, which override `rigboot.toml`.
#[derive(Clone, Default)]
pub struct Overrides {
    pub interface: Option<String>,
    pub range: Option<AddressRange>,
    pub proxy: bool,
    pub allow_other_dhcp: bool,
}

/// All that the configuration directory says, checked and with the defaults filled in.
pub struct Config {
    pub health: HealthSettings,
    pub power: PowerSettings,
    pub api: ApiSettings,
    pub ports: Ports,
    pub interfaces: Vec<Interface>,
    pub networks: Vec<Network>,
    pub waiting: Vec<network::Waiting>,
    pub boot: BootSettings,
    pub own_loaders: OwnLoaders,
    pub peers: peers::PeerSettings,
    pub volumes: volumes::VolumeSettings,
    pub nodes: Nodes,
    pub users: Vec<UserEntry>,
    mounts: Vec<storage::MountEntry>,
    pub proof: ProofSettings,
    environments: Environments,
    files: NodeFiles,
    pub authorized_keys: Vec<String>,
    pub findings: Findings,
    host_addresses: HostAddresses,
    /// This is false while there is no `rigboot.toml`, and the flags are all that is set.
    on_disk: bool,
}

impl Config {
    /// Reads `rigboot.toml`. `host_addresses` has this machine's interfaces.
    pub(crate) fn parse(
        file: &TextFile,
        overrides: &Overrides,
        host_addresses: HostAddresses,
    ) -> Result<Self> {
        let written: SettingsFile = file.toml()?;
        let networks = network::resolve(written.network, overrides, &host_addresses, file)?;
        let nodes = Nodes::resolve(written.group, written.node, &networks, file)?;
        let Networks { interfaces, networks, waiting } = networks;
        Ok(Self {
            health: written.health,
            power: written.power,
            api: written.api,
            files: NodeFiles::default(),
            ports: written.ports,
            mounts: storage::resolve(written.mount, &nodes, file)?,
            nodes,
            users: users::resolve(written.user, file)?,
            interfaces,
            networks,
            waiting,
            boot: written.boot,
            own_loaders: OwnLoaders::default(),
            peers: written.peers,
            volumes: written.volumes,
            proof: ProofSettings::resolve(written.proof, file)?,
            environments: Environments::default(),
            authorized_keys: Vec::new(),
            findings: Findings::default(),
            host_addresses,
            on_disk: true,
        })
    }

    /// Returns only what any machine may have, and so no private file.
    pub(crate) fn environment_for(&self, node: &NodeIdentity) -> Result<Environment> {
        let (placed, links) = self.files.render(node, &self.environments, |_| false)?;
        Ok(Environment { files: self.environments.for_node(node), placed, links })
    }

    /// Returns the private files that are meant for the node, with or without those of its group.
    pub(crate) fn private_files_for(
        &self,
        node: &NodeIdentity,
        with_group: bool,
    ) -> Result<Vec<PlacedFile>> {
        if self.private_sources().is_empty() {
            return Ok(Vec::new());
        }
        let allowed = |scope: &Scope| with_group || !matches!(scope, Scope::Group(_));
        let (mut files, _) = self.files.render(node, &self.environments, allowed)?;
        files.retain(|file| file.private_mode.is_some());
        Ok(files)
    }

    /// Returns the path and the mode of each private file under `config/files/`.
    pub fn private_sources(&self) -> &[(PathBuf, u32)] {
        &self.files.private
    }

    /// Returns the path of each link under `config/files/`, and its target on the nodes.
    pub fn link_sources(&self) -> &[(PathBuf, String)] {
        &self.files.links
    }

    /// Returns the faults of the files, and one for each use of a group that they lack.
    pub(crate) fn faults_with(&self, uses: &BTreeSet<GroupUse>) -> Vec<String> {
        let dangling = uses.iter().filter(|own| !self.nodes.has_group(&own.group));
        dangling.map(GroupUse::as_fault).chain(self.findings.faults.clone()).collect()
    }

    pub fn network_of(&self, address: std::net::Ipv4Addr) -> Option<&Network> {
        self.networks.iter().find(|network| network.subnet.contains(&address))
    }

    /// The head never guesses: DHCP on the wrong network takes that network down.
    pub fn require_interface(&self) -> Result<()> {
        if self.interfaces.is_empty() && self.waiting.is_empty() {
            bail!("name the interface that faces the nodes; {}", self.host_addresses.hint());
        }
        Ok(())
    }

    /// Fails if an interface is waited for, other than those that the `running` head waits for too.
    fn require_addresses(self, running: Option<&Self>) -> Result<Self> {
        let already = running.map_or(&[][..], |running| &running.waiting);
        let is_new = |new: &&network::Waiting| {
            !already.iter().any(|old| old.interface == new.interface && (old.is_up || !new.is_up))
        };
        if let Some(waiting) = self.waiting.iter().find(is_new) {
            bail!("{}", waiting.cause);
        }
        Ok(self)
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Reads `text` as the `rigboot.toml` of a machine whose `lan0` is 10.0.0.1/24, and has a
    /// second subnet.
    pub fn parse(text: &str) -> Result<Config> {
        let file = TextFile::decode("rigboot.toml".as_ref(), text.as_bytes())?;
        let host = host_addresses::tests::lan0(&["10.0.0.1/24", "172.16.0.1/24"]);
        Config::parse(&file, &Overrides::default(), host)?.require_addresses(None)
    }

    #[test]
    fn a_network_may_lie_in_an_interfaces_second_subnet() {
        for key in
            ["subnet = '172.16.0.0/24'", "range = '172.16.0.5-172.16.0.9'", "router = '172.16.0.9'"]
        {
            let config = parse(&format!("[[network]]\ninterface = 'lan0'\n{key}")).unwrap();
            assert_eq!(config.interfaces[0].address.to_string(), "172.16.0.1/24");
        }
    }

    #[test]
    fn each_fault_gets_its_line_and_a_remedy() {
        let lan = "[[network]]\ninterface = 'lan0'\n";
        let node = "[[node]]\nmac = '02:00:00:00:00:01'\n";
        for (text, expected) in [
            (format!("{lan}rnage = ''"), ":3: unknown key `rnage`; did you mean `range`?"),
            (
                format!("{lan}range = '10.0.0.5-10.0.1.9'"),
                ":1: 10.0.1.9 is no host address in 10.0.0.0/24; ",
            ),
            (format!("{lan}range = '10.0.0.9-10.0.0.5'"), ":3: the range ends before it starts"),
            (format!("{lan}{lan}"), ":3: 10.0.0.0/24 overlaps 10.0.0.0/24"),
            (
                "[[network]]\ninterface = 'eth9'".into(),
                ":1: \"eth9\" is no interface that is up with an IPv4 address; this machine has lan0 (10.0.0.1/24)",
            ),
            (
                "[[network]]\nsubnet = '10.5.0.0/24'".into(),
                ":1: nodes behind a relay need a `router`",
            ),
            (format!("{node}{node}"), ":3: 02:00:00:00:00:01 is listed twice"),
            (
                format!("{lan}{node}address = '10.0.0.1'"),
                ":3: 10.0.0.1 belongs to the head or a router",
            ),
            (format!("{lan}{node}address = '10.9.0.1'"), ":3: 10.9.0.1 lies in no [[network]]"),
            (format!("{node}group = 'lab'"), ":1: there is no [[group]] named lab"),
            ("[boot]\nkernel_args = 'a=${mac}'".into(), ":2: kernel arguments cannot hold `${`"),
            (
                "[boot]\nkernel_args = 'rigboot.break=top'".into(),
                ":2: kernel argument rigboot.break=top: the steps are",
            ),
            ("[boot]\nzram_percent = 100".into(), ":2: zram_percent must lie in 10..=90"),
            ("[proof]\ncpu_gops = nan".into(), ":2: the figure must lie between"),
            ("[proof.gpu.RTX4090]\ntops = 1".into(), ":1: \"RTX4090\" is no model"),
            ("[proof]\ninterval_minutes = -1".into(), ":2: interval_minutes must lie"),
            ("[health]\nboots_per_hour = 10".into(), ":2: the number must lie between 0 and 9"),
            ("[health]\nwebhook = 'file:///x'".into(), ":2: a webhook is an http"),
            ("[power]\nrecover = 'soon'".into(), ":2: \"soon\" is no time to recover"),
            (format!("{node}outlet = '$(reboot)'"), ":1: \"$(reboot)\" cannot name an outlet"),
            (
                format!("{node}[[node]]\nmac = ['02:00:00:00:00:02', '02:00:00:00:00:01']"),
                ":3: 02:00:00:00:00:01 is listed twice",
            ),
            ("[[node]]\nmac = []".into(), ":2: list 1 to 16 MAC"),
            ("[[node]]\nmac = ['02:00:00:00:00:01', 'x']".into(), ":2: \"x\" is not a MAC"),
            (
                "[boot]\nloader = 'loaders/../key'".into(),
                ":2: \"loaders/../key\" cannot name a loader",
            ),
            ("format = 2".into(), ":1: this is format 2"),
        ] {
            let error = format!("{:#}", parse(&text).err().unwrap());
            assert!(error.starts_with(&format!("rigboot.toml{expected}")), "{error}");
        }
    }

    #[test]
    fn the_template_is_valid_with_its_examples_switched_on() {
        assert!(parse(source::TEMPLATE).unwrap().networks.is_empty());
        let live = source::TEMPLATE.replace("\n# ", "\n").replace("eth1", "lan0");
        assert_eq!(parse(&live).unwrap().interfaces[0].name, "lan0");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn an_accepted_range_holds_only_host_addresses(prefix in 0..=32_u8, first: u8, last: u8, ranged: bool) {
            let range = if ranged { format!("range = '10.5.0.{first} - 10.5.0.{last}'") } else { String::new() };
            if let Ok(config) = parse(&format!("[[network]]\nsubnet = '10.5.0.0/{prefix}'\nrouter = '10.5.0.1'\n{range}")) {
                let Network { subnet, range, .. } = config.networks[0];
                prop_assert!(subnet.network() < range.first && range.first <= range.last && range.last < subnet.broadcast());
            }
        }
    }
}
