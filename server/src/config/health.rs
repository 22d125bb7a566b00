//! The `[health]` table.

use rigboot_formats::text::Within;
use schemars::JsonSchema;
use serde::Deserialize;

const MAX_WEBHOOK_BYTES: usize = 2000;

/// These keys say when the head takes a boot for faulty, and where it reports failures.
#[derive(Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct HealthSettings {
    /// A node that is silent for this many seconds in the middle of a boot is shown as `STALLED`.
    pub stall_seconds: u32,
    /// A node that has booted this many times within an hour waits in its loader, until the hour
    /// has passed or you run `rigboot node reboot`. Only boots that reached the kernel count. The
    /// value 0 turns this limit on boot loops off.
    // The head remembers ten boots of a node, and one of them is the boot that it holds back.
    #[schemars(with = "u32", range(max = 9))]
    #[schemars(extend("default" = HealthSettings::default().boots_per_hour.0))]
    pub boots_per_hour: Within<0, 9>,
    /// Every five seconds, the head posts the new failures to this URL as JSON, up to 200 in one
    /// request. It repeats a request that fails, so a failure may arrive twice.
    #[schemars(with = "Option<String>", length(max = MAX_WEBHOOK_BYTES))]
    #[schemars(extend("x-limits" = "`http://` or `https://`, in ASCII without spaces"))]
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
        let is_plain = url.bytes().all(|byte| byte.is_ascii_graphic());
        (has_scheme && is_plain && url.len() <= MAX_WEBHOOK_BYTES)
            .then(|| Self(url.into()))
            .ok_or("a webhook is an http:// or https:// address without spaces")
    }
}
