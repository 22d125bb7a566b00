//! The `[peers]` table.

use std::num::NonZeroU32;

use rigboot_formats::kernel_args::PeerArgs;
use serde::Deserialize;

const DEFAULT_UPLOAD_MBIT: NonZeroU32 = NonZeroU32::new(500).unwrap();

#[derive(Clone, Copy, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PeerSettings {
    pub enabled: bool,
    upload_mbit: NonZeroU32,
    memory_mb: u32,
}

impl Default for PeerSettings {
    fn default() -> Self {
        Self { enabled: true, upload_mbit: DEFAULT_UPLOAD_MBIT, memory_mb: 256 }
    }
}

impl PeerSettings {
    pub fn upload_bytes_per_second(self) -> f64 {
        f64::from(self.upload_mbit.get()) * 1e6 / 8.0
    }

    pub fn for_node(self, port: u16) -> Option<PeerArgs> {
        let Self { enabled, upload_mbit, memory_mb } = self;
        enabled.then_some(PeerArgs { port, upload_mbit, memory_mb })
    }
}
