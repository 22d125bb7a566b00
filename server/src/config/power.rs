//! The `[power]` table.

use std::path::PathBuf;

use rigboot_formats::text::Within;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// These keys say how the head wakes nodes, cycles their outlets, and brings back those that stay
/// down.
#[derive(Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct PowerSettings {
    /// The head waits this many milliseconds between two nodes of one subnet that it wakes or
    /// cycles. Waking and cycling share one queue for each subnet. At the default, a subnet of 240
    /// nodes takes two minutes.
    #[schemars(with = "u32", range(max = 600_000))]
    #[schemars(extend("default" = PowerSettings::default().stagger_ms.0))]
    pub stagger_ms: Within<0, 600_000>,
    /// This program switches an outlet of a PDU off and on. A relative path starts at `config/`.
    /// The head runs it as `HOOK cycle OUTLET`, with the node's name in `RIGBOOT_NODE`, up to 64
    /// at a time. The program has one minute, and must exit with status 0.
    #[schemars(extend("x-limits" = "the path of an executable file"))]
    pub hook: Option<PathBuf>,
    /// This says when the head wakes and cycles nodes by itself. With `"after-start"`, it does so
    /// for nodes that have registered before and have not returned since the head started, as
    /// after a power cut. With `"always"`, it does so whenever a node falls silent. With
    /// `"never"`, it does not. It cycles a node only while another node of the same subnet, and of
    /// the same switch if it knows the switch, is online.
    #[schemars(with = "String", extend("enum" = ["after-start", "always", "never"]))]
    pub recover: Recovery,
    /// A node that has not returned within this many seconds is woken by Wake-on-LAN. If it is
    /// still down after the same time again, or after `post_seconds` if that is longer, the head
    /// cycles its outlet. The head then tries twice more, after twice and four times that wait,
    /// and gives up. A node without an outlet is woken each time.
    #[schemars(with = "u32", range(min = 1, max = 86_400))]
    #[schemars(extend("default" = PowerSettings::default().recover_seconds.0))]
    pub recover_seconds: Within<1, 86_400>,
    /// A node may take this many seconds from power-on to its first DHCP request, and the head
    /// does not cycle its outlet in that time. Allow for the slowest cold start. Without this key,
    /// the head allows twice as long as the reboots of the node or of its group have taken, and at
    /// least 900 seconds.
    #[schemars(with = "Option<u32>", range(min = 1, max = 86_400))]
    #[schemars(extend("x-default" = "900, or more as measured"))]
    pub post_seconds: Option<Within<1, 86_400>>,
}

impl Default for PowerSettings {
    fn default() -> Self {
        Self {
            stagger_ms: Within(500),
            hook: None,
            recover: Recovery::AfterStart,
            recover_seconds: Within(180),
            post_seconds: None,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", rename_all = "kebab-case")]
pub enum Recovery {
    Never,
    /// Only nodes that have not been heard from since the head started are recovered.
    AfterStart,
    Always,
}

impl TryFrom<String> for Recovery {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.trim().to_lowercase().replace(['_', ' '], "-").as_str() {
            "never" => Ok(Self::Never),
            "after-start" => Ok(Self::AfterStart),
            "always" => Ok(Self::Always),
            _ => Err(format!("{text:?} is no time to recover; use after-start, always or never")),
        }
    }
}
