//! Prints text, and formats the values that many commands show.

use std::fmt::{self, Display};
use std::io::{ErrorKind, Write};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
pub use rigboot_formats::text::columns;
use rigboot_formats::{Name, host_list};

/// The output went to a program such as `head -n 1`, which has closed it.
#[derive(Debug)]
pub struct OutputClosed;

impl Display for OutputClosed {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("the output was closed")
    }
}

pub fn print(text: &str) -> Result<()> {
    match writeln!(std::io::stdout(), "{text}") {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => {
            Err(anyhow::Error::msg(OutputClosed))
        }
        result => Ok(result?),
    }
}

pub fn table<const N: usize>(
    titles: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    columns("", std::iter::once(titles.map(String::from)).chain(rows))
}

pub fn or_dash(value: Option<impl Display>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

pub fn list(items: impl IntoIterator<Item: Display>) -> String {
    let items = Vec::from_iter(items.into_iter().map(|item| item.to_string()));
    if items.is_empty() { "-".into() } else { items.join(", ") }
}

/// Writes many names briefly, as in `rig[001-240]`.
pub fn as_host_list<'a>(names: impl IntoIterator<Item = &'a Name>) -> String {
    host_list::fold(names.into_iter().map(Name::as_str))
}

pub fn ago(unix_ms: u64) -> String {
    match rigboot_formats::unix_ms().saturating_sub(unix_ms) / 1000 {
        seconds @ ..120 => format!("{seconds} s ago"),
        seconds @ ..7200 => format!("{} min ago", seconds / 60),
        seconds @ ..172_800 => format!("{} h ago", seconds / 3600),
        seconds => format!("{} d ago", seconds / 86_400),
    }
}

pub fn timestamp(unix_ms: u64) -> String {
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_millis(unix_ms)).to_string()
}
