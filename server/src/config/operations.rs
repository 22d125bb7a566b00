//! The `[api]`, `[health]` and `[power]` tables.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::path::PathBuf;

use rigboot_formats::text::Within;
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ApiSettings {
    pub listen: SocketAddrV4,
}

impl Default for ApiSettings {
    fn default() -> Self {
        Self { listen: SocketAddrV4::new(Ipv4Addr::LOCALHOST, 8473) }
    }
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct HealthSettings {
    /// A boot that is silent for this long is shown as stalled.
    pub stall_seconds: u32,
    /// The head remembers ten boots of a node, and one is the boot that it holds back.
    pub boots_per_hour: Within<0, 9>,
    pub webhook: Option<WebhookUrl>,
}

impl Default for HealthSettings {
    fn default() -> Self {
        Self { stall_seconds: 120, boots_per_hour: Within(6), webhook: None }
    }
}

#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct WebhookUrl(pub String);

impl TryFrom<String> for WebhookUrl {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let url = text.trim();
        let has_scheme =
            ["http://", "https://"].iter().any(|scheme| url.to_lowercase().starts_with(scheme));
        (has_scheme && url.len() <= 2000 && url.bytes().all(|byte| byte.is_ascii_graphic()))
            .then(|| Self(url.into()))
            .ok_or("a webhook is an http:// or https:// address without spaces")
    }
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PowerSettings {
    /// Between one node's being woken or cycled and the next's.
    pub stagger_ms: Within<0, 600_000>,
    /// Below `config/`, unless absolute.
    pub hook: Option<PathBuf>,
    pub recover: Recovery,
    /// How long a node gets to return, before each further step.
    pub recover_seconds: Within<1, 86_400>,
}

impl Default for PowerSettings {
    fn default() -> Self {
        Self {
            stagger_ms: Within(500),
            hook: None,
            recover: Recovery::AfterStart,
            recover_seconds: Within(180),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub enum Recovery {
    Never,
    /// Only nodes that have not been heard from since the head started.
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
