//! The `[boot]` table, whose keys a `[[group]]` or a `[[node]]` can also set.

use anyhow::{Result, bail, ensure};
use rigboot_formats::image::RootMode;
use rigboot_formats::kernel_args::{DEFAULT_ZRAM_PERCENT, KernelArgs, ZRAM_PERCENT};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// This limit holds for each of the site, the group and the node. Together with the head's own
/// arguments, all three stay under the kernel's limit of 2,047 bytes.
pub(super) const MAX_KERNEL_ARGS_BYTES: usize = 480;
pub(super) const KERNEL_ARGS_LIMITS: &str = "ASCII without quotes or any of `$ \\ # ; & |`; no `BOOTIF`; no `rigboot.*` but `rigboot.break`";
pub(super) const ROOT_MODES: [RootMode; 2] = [RootMode::Overlay, RootMode::Zram];
pub(super) const LOADERS: [Loader; 5] =
    [Loader::Auto, Loader::Snponly, Loader::Ipxe, Loader::Shim, Loader::Undionly];

/// These keys hold for all nodes. A `[[group]]` or a `[[node]]` can set the same keys. A node's own
/// value wins over its group's, and the group's wins over this table's. Kernel arguments are the
/// exception: they add up.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct BootSettings {
    /// This says how a node holds its root file system in RAM. With `"overlay"`, the image's
    /// SquashFS stays mounted under a writable layer on zram. With `"zram"`, the whole tree is
    /// copied to zram, which container engines need because their storage cannot sit on an overlay.
    #[schemars(with = "Option<String>", extend("enum" = ROOT_MODES))]
    #[schemars(extend("x-default" = "what the image's profile says"))]
    pub root: Option<RootMode>,
    /// This chooses the boot loader. With `"auto"`, the head goes by the node's firmware.
    /// `"snponly"` is iPXE with the firmware's NIC driver, and `"ipxe"` is iPXE with its own NIC
    /// drivers. `"shim"` is for Secure Boot, and spares such a node the failed first boot by which
    /// `"auto"` recognises it. `"undionly"` also replaces the iPXE in a BIOS NIC's own ROM.
    #[schemars(with = "Option<String>", extend("enum" = LOADERS, "default" = Loader::default()))]
    pub loader: Option<Loader>,
    /// This is the size of a node's writable file system, as a percentage of the node's RAM.
    #[schemars(with = "Option<u8>", range(min = *ZRAM_PERCENT.start(), max = *ZRAM_PERCENT.end()))]
    #[schemars(extend("default" = DEFAULT_ZRAM_PERCENT))]
    pub zram_percent: Option<ZramPercent>,
    /// These kernel arguments follow the head's own, which are
    /// `console=tty0 loglevel=6 panic=10 systemd.watchdog_sec=60`. Add `panic=0` to keep a node
    /// from rebooting after a kernel panic, or `systemd.watchdog_sec=0` to turn its watchdog off.
    #[schemars(with = "Option<String>", length(max = MAX_KERNEL_ARGS_BYTES))]
    #[schemars(extend("x-limits" = KERNEL_ARGS_LIMITS))]
    pub kernel_args: Option<ExtraArgs>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", rename_all = "lowercase")]
pub enum Loader {
    #[default]
    Auto,
    Snponly,
    Ipxe,
    Shim,
    /// A BIOS gets this loader even if its NIC has an iPXE of its own.
    Undionly,
}

impl TryFrom<String> for Loader {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        Ok(match text.trim().to_ascii_lowercase().split('.').next().unwrap_or_default() {
            "auto" => Self::Auto,
            "snponly" => Self::Snponly,
            "ipxe" => Self::Ipxe,
            "shim" | "shimx64" => Self::Shim,
            "undionly" => Self::Undionly,
            _ => bail!("{text:?} is no loader; use auto, snponly, ipxe, shim or undionly"),
        })
    }
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "i64")]
pub struct ZramPercent(pub u8);

impl TryFrom<i64> for ZramPercent {
    type Error = String;

    fn try_from(number: i64) -> Result<Self, String> {
        let percent = u8::try_from(number).ok().filter(|percent| ZRAM_PERCENT.contains(percent));
        percent.map(Self).ok_or_else(|| format!("zram_percent must lie in {ZRAM_PERCENT:?}"))
    }
}

/// Kernel arguments that no boot loader takes for commands.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct ExtraArgs(pub Vec<String>);

impl TryFrom<String> for ExtraArgs {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        let risky = |c: &char| {
            !(c.is_ascii_graphic() || c.is_ascii_whitespace()) || "$\\'\"#;&|".contains(*c)
        };
        if let Some(character) = text.chars().find(risky) {
            bail!("kernel arguments cannot hold {character:?}, which a boot loader would act on");
        }
        ensure!(
            text.len() <= MAX_KERNEL_ARGS_BYTES,
            "kernel_args is over {MAX_KERNEL_ARGS_BYTES} bytes"
        );
        let words = Vec::from_iter(text.split_whitespace().map(String::from));
        let reserved = |word: &&String| {
            ["rigboot.", "BOOTIF="].iter().any(|start| word.starts_with(start))
                && !word.starts_with("rigboot.break=")
        };
        if let Some(word) = words.iter().find(reserved) {
            bail!(
                "the head sets {word} itself; of Rigboot's arguments only rigboot.break belongs here"
            );
        }
        text.parse::<KernelArgs>()?;
        Ok(Self(words))
    }
}
