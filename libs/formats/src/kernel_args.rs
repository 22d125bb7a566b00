//! The kernel arguments through which the head and the operator instruct the init.

use std::fmt;
use std::net::{SocketAddr, SocketAddrV4};
use std::num::NonZeroU32;
use std::ops::RangeInclusive;
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, bail, ensure};

use crate::image::RootMode;
use crate::signature::PublicKey;
use crate::{BootId, Hash, Mac};

pub const ZRAM_PERCENT: RangeInclusive<u8> = 10..=90;
const DEFAULT_ZRAM_PERCENT: u8 = 50;
/// zram's table takes 6 MB of RAM for each GB of its size, however little it holds.
const MAX_DEFAULT_ZRAM_BYTES: u64 = 32 << 30;
pub const VLANS: RangeInclusive<u16> = 1..=4094;

/// The size of the zram device that takes a node's files, before compression.
pub fn zram_bytes(memory_bytes: u64, percent: Option<u8>) -> u64 {
    let share = |percent: u8| (memory_bytes / 100).saturating_mul(percent.into());
    percent.map_or(share(DEFAULT_ZRAM_PERCENT).min(MAX_DEFAULT_ZRAM_BYTES), share)
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct KernelArgs {
    pub head: Option<HeadArgs>,
    pub boot_mac: Option<Mac>,
    /// The boot network's frames carry this tag.
    pub vlan: Option<u16>,
    pub root_mode: Option<RootMode>,
    pub zram_percent: Option<u8>,
    pub breaks: Vec<BreakPoint>,
}

/// How to reach the head, and what to trust.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HeadArgs {
    pub http: SocketAddrV4,
    pub tls_port: u16,
    /// The head's UDP port for the kernel's netconsole.
    pub log_port: u16,
    pub tls_pin: Hash,
    pub signing_key: PublicKey,
    pub release: Hash,
    pub boot: BootId,
    /// This is `None` if nodes fetch from the head alone.
    pub peers: Option<PeerArgs>,
}

/// How the node serves other nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PeerArgs {
    pub port: u16,
    /// The upload limit, which applies once the node has booted.
    pub upload_mbit: NonZeroU32,
    /// The RAM limit for files that the node keeps only to serve them.
    pub memory_mb: u32,
}

impl HeadArgs {
    pub fn tls(&self) -> SocketAddr {
        (*self.http.ip(), self.tls_port).into()
    }
}

/// `rigboot.break=STEP` opens a shell before that step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BreakPoint {
    Network,
    Root,
    Register,
    Plugins,
    Systemd,
}

impl BreakPoint {
    const ALL: [Self; 5] =
        [Self::Network, Self::Root, Self::Register, Self::Plugins, Self::Systemd];

    pub fn name(self) -> &'static str {
        match self {
            Self::Network => "network",
            Self::Root => "root",
            Self::Register => "register",
            Self::Plugins => "plugins",
            Self::Systemd => "systemd",
        }
    }
}

impl FromStr for BreakPoint {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::ALL
            .into_iter()
            .find(|step| step.name().eq_ignore_ascii_case(text))
            .ok_or_else(|| anyhow!("the steps are {}", Self::ALL.map(Self::name).join(", ")))
    }
}

/// Splits a command line as the kernel does. Fails for what iPXE or GRUB cannot pass on unchanged.
pub fn split_arguments(line: &str) -> Result<Vec<&str>> {
    // GRUB puts a backslash before each of these, and the kernel does not take it away.
    let is_refused = |own: &char| matches!(own, '\\' | '\'') || !own.is_ascii_graphic();
    if let Some(character) = line.chars().filter(|own| !own.is_ascii_whitespace()).find(is_refused)
    {
        bail!(
            "kernel arguments cannot hold {character:?}; use ASCII, and double quotes around a value with spaces"
        );
    }
    ensure!(!line.contains("${"), "kernel arguments cannot hold `${{`, which iPXE would replace");
    let mut is_quoted = false;
    let arguments = line.split(|character: char| {
        is_quoted ^= character == '"';
        character.is_ascii_whitespace() && !is_quoted
    });
    let arguments = Vec::from_iter(arguments.filter(|argument| !argument.is_empty()));
    for argument in &arguments {
        let is_sound = match Vec::from_iter(argument.split('"')).as_slice() {
            [_] => true,
            [name, value, ""] => {
                let is_whole = name.find('=').map_or(name.is_empty(), |at| at + 1 == name.len());
                is_whole && argument.len() > 2 && !value.contains(char::is_control)
            }
            _ => false,
        };
        ensure!(
            is_sound,
            "kernel argument {argument:?}: put one pair of quotes around the whole value, on one line"
        );
    }
    Ok(arguments)
}

struct Words<'a>(Vec<(&'a str, &'a str)>);

impl Words<'_> {
    /// The last value wins, as with the kernel's own arguments.
    fn last(&self, key: &str) -> Option<&str> {
        self.0.iter().rev().find(|(name, _)| *name == key).map(|(_, value)| *value)
    }

    fn optional<T: FromStr<Err: fmt::Display>>(&self, key: &str) -> Result<Option<T>> {
        self.last(key).map(|value| parse_value(key, value)).transpose()
    }

    fn required<T: FromStr<Err: fmt::Display>>(&self, key: &str) -> Result<T> {
        self.optional(key)?.with_context(|| format!("rigboot.head= needs {key}= beside it"))
    }
}

fn parse_value<T: FromStr<Err: fmt::Display>>(key: &str, value: &str) -> Result<T> {
    value.parse().map_err(|error| anyhow!("kernel argument {key}={value}: {error}"))
}

impl FromStr for KernelArgs {
    type Err = anyhow::Error;

    fn from_str(line: &str) -> Result<Self> {
        let words =
            Words(line.split_whitespace().filter_map(|word| word.split_once('=')).collect());
        let peers = match words.optional("rigboot.peer_port")? {
            Some(port) => Some(PeerArgs {
                port,
                upload_mbit: words.required("rigboot.peer_mbit")?,
                memory_mb: words.required("rigboot.peer_mb")?,
            }),
            None => None,
        };
        let head = match words.optional("rigboot.head")? {
            Some(http) => Some(HeadArgs {
                http,
                tls_port: words.required("rigboot.tls_port")?,
                log_port: words.required("rigboot.log_port")?,
                tls_pin: words.required("rigboot.tls_pin")?,
                signing_key: words.required("rigboot.key")?,
                release: words.required("rigboot.release")?,
                boot: words.required("rigboot.boot")?,
                peers,
            }),
            None => None,
        };
        // PXELINUX puts the hardware type first; iPXE and GRUB scripts often leave it out.
        let boot_mac = words
            .last("BOOTIF")
            .map(|value| value.strip_prefix("01-").filter(|mac| mac.len() == 17).unwrap_or(value))
            .map(|mac| parse_value("BOOTIF", mac))
            .transpose()?;
        if head.is_some() && boot_mac.is_none() {
            bail!("rigboot.head= needs BOOTIF= beside it");
        }
        let zram_percent = words.optional("rigboot.zram_percent")?;
        if zram_percent.is_some_and(|percent| !ZRAM_PERCENT.contains(&percent)) {
            bail!("rigboot.zram_percent= must lie in {ZRAM_PERCENT:?}");
        }
        let vlan = words.optional("rigboot.vlan")?;
        if vlan.is_some_and(|id| !VLANS.contains(&id)) {
            bail!("rigboot.vlan= must lie in {VLANS:?}");
        }
        let breaks = (words.0.iter().filter(|(key, _)| *key == "rigboot.break"))
            .flat_map(|(key, steps)| steps.split(',').map(move |step| parse_value(key, step)))
            .collect::<Result<_>>()?;
        Ok(Self {
            head,
            boot_mac,
            vlan,
            root_mode: words.optional("rigboot.root")?,
            zram_percent,
            breaks,
        })
    }
}

impl fmt::Display for KernelArgs {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut words = Vec::new();
        words.extend(self.boot_mac.map(|mac| format!("BOOTIF=01-{}", mac.dashed())));
        if let Some(head) = &self.head {
            words.extend([
                format!("rigboot.head={}", head.http),
                format!("rigboot.tls_port={}", head.tls_port),
                format!("rigboot.log_port={}", head.log_port),
                format!("rigboot.tls_pin={}", head.tls_pin),
                format!("rigboot.key={}", head.signing_key),
                format!("rigboot.release={}", head.release),
                format!("rigboot.boot={}", head.boot),
            ]);
        }
        if let Some(peers) = self.head.and_then(|head| head.peers) {
            words.extend([
                format!("rigboot.peer_port={}", peers.port),
                format!("rigboot.peer_mbit={}", peers.upload_mbit),
                format!("rigboot.peer_mb={}", peers.memory_mb),
            ]);
        }
        words.extend(self.vlan.map(|id| format!("rigboot.vlan={id}")));
        words.extend(self.root_mode.map(|mode| format!("rigboot.root={mode}")));
        words.extend(self.zram_percent.map(|percent| format!("rigboot.zram_percent={percent}")));
        words.extend(self.breaks.iter().map(|step| format!("rigboot.break={}", step.name())));
        out.write_str(&words.join(" "))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::Hex;

    #[test]
    fn what_the_head_writes_the_init_reads() {
        let args = KernelArgs {
            head: Some(HeadArgs {
                http: "10.0.0.1:8470".parse().unwrap(),
                tls_port: 8471,
                log_port: 8472,
                tls_pin: Hex([1; 32]),
                signing_key: Hex([2; 32]),
                release: Hex([3; 32]),
                boot: Hex([4; 16]),
                peers: Some(PeerArgs { port: 8473, upload_mbit: NonZeroU32::MIN, memory_mb: 0 }),
            }),
            boot_mac: Some(Mac([1, 2, 3, 4, 5, 6])),
            vlan: Some(100),
            root_mode: Some(RootMode::Zram),
            zram_percent: Some(60),
            breaks: vec![BreakPoint::Root, BreakPoint::Systemd],
        };
        assert_eq!(format!("quiet {args}\n").parse::<KernelArgs>().unwrap(), args);
    }

    #[test]
    fn zram_is_capped_on_a_large_server_unless_the_operator_sizes_it() {
        assert_eq!(zram_bytes(4_000_000_000, None), 2_000_000_000);
        assert_eq!(zram_bytes(2_000_000_000_000, None), 32 << 30);
        assert_eq!(zram_bytes(2_000_000_000_000, Some(10)), 200_000_000_000);
    }

    #[test]
    fn quotes_hold_a_whole_value_together() {
        let arguments =
            ["memmap=64K$0x18690000", "acpi_osi=\"Windows 2020\"", "\"a=b  c\"", "l=1;2#"];
        assert_eq!(split_arguments(&arguments.join(" \n ")).unwrap(), arguments);
        for line in [
            "a=\"b",
            "a=b\"c\"",
            "a=\"b\"c",
            "a=b=\"c\"",
            "a=\"b\nc\"",
            "a='b'",
            "a=\\",
            "\"\"",
            "é",
        ] {
            assert!(split_arguments(line).is_err(), "{line}");
        }
    }

    #[test]
    fn only_whole_words_count() {
        let line = "zram notrigboot.root=zram url=http://x/rigboot.head=1";
        assert_eq!(line.parse::<KernelArgs>().unwrap(), KernelArgs::default());
    }

    #[test]
    fn an_unknown_step_lists_the_known_ones() {
        let error = "rigboot.break=top".parse::<KernelArgs>().unwrap_err().to_string();
        assert!(
            error.ends_with("the steps are network, root, register, plugins, systemd"),
            "{error}"
        );
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn whatever_parses_survives_printing(
            line in "((BOOTIF|rigboot\\.(root|break|head|vlan|zram_percent))=(zram|root|[0-9é,-]{0,3}) ){0,3}"
        ) {
            if let Ok(args) = line.parse::<KernelArgs>() {
                prop_assert_eq!(args.to_string().parse::<KernelArgs>().unwrap(), args);
            }
        }
    }
}
