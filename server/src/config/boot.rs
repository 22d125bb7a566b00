//! The `[boot]` table, whose keys a `[[group]]` or a `[[node]]` can also set.

use anyhow::{Result, bail, ensure};
use rigboot_formats::image::RootMode;
use rigboot_formats::kernel_args::{KernelArgs, ZRAM_PERCENT, split_arguments};
use rigboot_formats::text::Within;
use schemars::JsonSchema;
use serde::Deserialize;

use super::loaders::{LIMITS as LOADER_LIMITS, Loader};

/// A bad cable brings a gigabit link down to 100 Mbit/s, and nothing else shows it.
pub const USUAL_LINK_MBIT: u32 = 1000;

/// This limit holds for each of the site, the group and the node. Together with the head's own
/// arguments, all three stay under the kernel's limit of 2,047 bytes.
pub(super) const MAX_KERNEL_ARGS_BYTES: usize = 480;
pub(super) const KERNEL_ARGS_LIMITS: &str = "ASCII without `\\`, `'` or `${`; double quotes only around a whole value or argument; no `BOOTIF`; no `rigboot.*` but `rigboot.break`";
pub(super) const ROOT_MODES: [RootMode; 2] = [RootMode::Overlay, RootMode::Zram];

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
    /// This chooses the [boot loader](boot.md#firmware-and-loaders). With `"auto"`, the head goes by
    /// the node's firmware. `"ipxe"` is iPXE with its own NIC drivers, for BIOS and UEFI. `"shim"` is
    /// for Secure Boot, and spares such a node the failed first boot by which `"auto"` recognises it.
    /// `"loaders/FILE"` is a file of your own in `config/loaders/`.
    #[schemars(with = "Option<String>", extend("x-limits" = LOADER_LIMITS, "default" = "auto"))]
    pub loader: Option<Loader>,
    /// Linux tags the boot network's frames with this VLAN. The firmware has its own setting for
    /// that. The value 0 means no tag.
    #[schemars(with = "Option<u32>", range(min = 0, max = 4094), extend("default" = 0))]
    pub vlan: Option<Within<0, 4094>>,
    /// A boot NIC whose link runs at this many Mbit/s is normal. A slower one makes its node
    /// `degraded`, since it usually has a bad cable.
    #[schemars(with = "Option<u32>", range(min = 10, max = 1_600_000), extend("default" = USUAL_LINK_MBIT))]
    pub link_mbit: Option<Within<10, 1_600_000>>,
    /// This is the size of a node's writable file system, as a percentage of the node's RAM.
    #[schemars(with = "Option<u8>", range(min = *ZRAM_PERCENT.start(), max = *ZRAM_PERCENT.end()))]
    #[schemars(extend("x-default" = "50, and at most 32 GiB"))]
    pub zram_percent: Option<ZramPercent>,
    /// These kernel arguments follow the head's own, which are
    /// `console=tty0 loglevel=6 panic=10 systemd.watchdog_sec=60`. Add `panic=0` to keep a node
    /// from rebooting after a kernel panic, or `systemd.watchdog_sec=0` to turn its watchdog off.
    #[schemars(with = "Option<String>", length(max = MAX_KERNEL_ARGS_BYTES))]
    #[schemars(extend("x-limits" = KERNEL_ARGS_LIMITS))]
    pub kernel_args: Option<ExtraArgs>,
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

/// Kernel arguments that every boot loader can pass on. Each keeps its quotes.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct ExtraArgs(pub Vec<String>);

impl TryFrom<String> for ExtraArgs {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        ensure!(
            text.len() <= MAX_KERNEL_ARGS_BYTES,
            "kernel_args is over {MAX_KERNEL_ARGS_BYTES} bytes"
        );
        let arguments = split_arguments(&text)?;
        // The init takes no notice of quotes.
        let unquoted = text.replace('"', "");
        let reserved = |word: &&str| {
            ["rigboot.", "BOOTIF="].iter().any(|start| word.starts_with(start))
                && !word.starts_with("rigboot.break=")
        };
        if let Some(word) = unquoted.split_whitespace().find(reserved) {
            bail!(
                "the head sets {word} itself; of Rigboot's arguments only rigboot.break belongs here"
            );
        }
        text.parse::<KernelArgs>()?;
        Ok(Self(arguments.into_iter().map(String::from).collect()))
    }
}
