//! Values of a job file that check themselves, so that a fault keeps its line.

use std::ops::RangeInclusive;

use serde::Deserialize;
use toml::Value;

pub(super) const MAX_SUBTASKS: u32 = 100_000;

pub use rigboot_formats::text::Within as Count;

/// A program and its arguments. No shell ever reads them.
#[derive(Clone, Deserialize)]
#[serde(try_from = "Value")]
pub struct Argv(pub Vec<String>);

impl TryFrom<Value> for Argv {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let is_usable = |words: &Vec<String>| {
            words.first().is_some_and(|program| !program.is_empty())
                && !words.concat().contains('\0')
        };
        (value.try_into().ok().filter(is_usable).map(Self))
            .ok_or(r#"write a command as a list of texts, such as ["sh", "work.sh"]"#)
    }
}

#[derive(Clone, Deserialize)]
#[serde(try_from = "Value")]
pub struct Subtasks(pub(super) RangeInclusive<u32>);

impl Default for Subtasks {
    fn default() -> Self {
        Self(0..=0)
    }
}

impl Subtasks {
    pub fn range(&self) -> RangeInclusive<u32> {
        self.0.clone()
    }

    pub fn count(&self) -> u32 {
        self.0.end() - self.0.start() + 1
    }
}

impl TryFrom<Value> for Subtasks {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let ends = || match &value {
            Value::Integer(count) => Some((0, u32::try_from(*count).ok()?.checked_sub(1)?)),
            _ => {
                let (first, last) = value.as_str()?.split_once('-')?;
                first.trim().parse().ok().zip(last.trim().parse().ok())
            }
        };
        let ends = ends().filter(|(first, last)| first <= last && last - first < MAX_SUBTASKS);
        ends.map(|(first, last)| Self(first..=last)).ok_or_else(|| {
            format!(
                r#"subtasks is a count or a range, such as 64 or "1-240", of up to {MAX_SUBTASKS}"#
            )
        })
    }
}

/// A finite number that is not negative.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "f64")]
pub struct Amount(pub f64);

impl TryFrom<f64> for Amount {
    type Error = &'static str;

    fn try_from(number: f64) -> Result<Self, Self::Error> {
        (number.is_finite() && number >= 0.0)
            .then_some(Self(number))
            .ok_or("this must be 0 or more")
    }
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
pub struct Pattern(pub regex_lite::Regex);

impl TryFrom<String> for Pattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let pattern = regex_lite::RegexBuilder::new(&text).multi_line(true).crlf(true).build();
        pattern.map(Self).map_err(|error| format!("this is no regular expression: {error}"))
    }
}

/// Finds a word among the choices, in upper or lower case.
pub(crate) fn choose<T: Copy>(text: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let found = choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(text.trim()));
    found.map(|(_, choice)| *choice).ok_or_else(|| {
        let words = Vec::from_iter(choices.iter().map(|(word, _)| *word));
        format!("{text:?} is not one of {}", words.join(", "))
    })
}
