//! The paths and bodies of `/api/v1`, for the head, the CLI and the tests.
//!
//! `--json` prints the same bodies. Fields are only ever added, and the comments on the types are
//! the text of the OpenAPI document.

mod jobs;
mod nodes;
mod operations;
pub mod paths;
mod proofs;
mod releases;
mod volumes;

pub use jobs::*;
pub use nodes::*;
pub use operations::*;
pub use proofs::*;
pub use releases::*;
pub use volumes::*;

/// Declares an enum whose variants are words in JSON, in queries and on the command line.
///
/// The word is a `tt`, since utoipa overlooks a `literal` and would document the variant's name.
macro_rules! words {
    ($(#[$about:meta])* $name:ident { $($(#[$own:meta])* $variant:ident = $word:tt,)* }) => {
        $(#[$about])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize, utoipa::ToSchema)]
        pub enum $name {
            $($(#[$own])* #[serde(rename = $word)] $variant,)*
        }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $word,)*
                }
            }
        }

        impl std::str::FromStr for $name {
            type Err = anyhow::Error;

            fn from_str(text: &str) -> anyhow::Result<Self> {
                let found = Self::ALL.iter().find(|own| own.name().eq_ignore_ascii_case(text.trim()));
                found.copied().ok_or_else(|| anyhow::anyhow!("use one of {}", [$($word,)*].join(", ")))
            }
        }
    };
}
use words;
