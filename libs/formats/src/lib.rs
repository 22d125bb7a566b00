//! What the head and its nodes both read: manifests, signatures, plugin archives,
//! environments and wire types. `docs/reference/formats.md` describes the stored ones.
//!
//! Every program links this crate, so it also holds the helpers for text files, commands and logs.

pub mod clock;
pub mod command;
pub mod console_password;
mod data_dir;
pub mod dpkg;
pub mod environment;
pub mod gpu_monitor;
mod hex_bytes;
pub mod host_list;
pub mod image;
pub mod kernel_args;
mod mac;
mod name;
pub mod node_paths;
pub mod pci;
pub mod peers;
pub mod plugin;
mod quiet_log;
pub mod release;
pub mod signature;
pub mod text;
mod toml_errors;
pub mod version;
pub mod volume;
pub mod wire;

pub use clock::unix_ms;
pub use data_dir::DataDir;
pub use hex_bytes::{Blob, BootId, Hash, Hex, Token};
pub use mac::Mac;
pub use name::Name;
pub use quiet_log::QuietLog;

/// Stores a type as the string that its `Display` writes and its `FromStr` reads.
#[macro_export]
macro_rules! serde_as_string {
    ($type:ty $(, const $size:ident)?) => {
        impl<$(const $size: usize)?> serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de $(, const $size: usize)?> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                String::deserialize(from)?.trim().parse().map_err(serde::de::Error::custom)
            }
        }
    };
}

/// Decimal megabytes, the unit of every size that Rigboot prints.
pub fn megabytes(bytes: u64) -> String {
    format!("{:.1} MB", bytes as f64 / 1e6)
}

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        ..Default::default()
    }
}
