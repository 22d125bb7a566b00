//! Reads YAML, and so JSON too, into a tree of text that knows its lines.

use std::fmt;

use anyhow::{Result, anyhow};
use rigboot_formats::text::{MAX_TEXT_BYTES, TextFile, printable};
use serde::de::{Deserialize, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_saphyr::Spanned;
use serde_saphyr::budget::BudgetBreach;

use super::limits;

#[derive(Default)]
pub enum Value {
    #[default]
    Null,
    Text(Box<str>),
    List(Box<[Value]>),
    Map(Box<[Field]>),
}

pub struct Field {
    pub line: usize,
    pub key: Box<str>,
    pub value: Value,
}

impl Value {
    pub fn field(&self, key: &str) -> Option<&Field> {
        self.fields().iter().find(|field| &*field.key == key)
    }

    /// Follows a path of keys. Whatever is missing is null.
    pub fn at(&self, path: &[&str]) -> &Self {
        path.iter().fold(self, |value, key| value.field(key).map_or(&Self::Null, |own| &own.value))
    }

    pub fn fields(&self) -> &[Field] {
        if let Self::Map(fields) = self { fields } else { &[] }
    }

    pub fn items(&self) -> &[Self] {
        if let Self::List(items) = self { items } else { &[] }
    }

    /// A list or a map gives a text that no check of a value accepts.
    pub fn text(&self) -> &str {
        match self {
            Self::Null => "",
            Self::Text(text) => text,
            Self::List(_) => "[...]",
            Self::Map(_) => "{...}",
        }
    }

    pub fn is_true(&self) -> bool {
        ["true", "yes"].iter().any(|word| word.eq_ignore_ascii_case(self.text()))
    }
}

/// Whether `key` stands at the start of a line, or in a map that is written with braces.
pub fn has_key(file: &TextFile, key: &str) -> bool {
    file.text.match_indices(key).any(|(start, _)| {
        let before = file.text[..start].trim_end_matches([' ', '\t', '-', '"', '\'']);
        let after = file.text[start + key.len()..].trim_start_matches([' ', '"', '\'']);
        after.starts_with(':') && (before.is_empty() || before.ends_with(['\n', '{', ',']))
    })
}

pub fn is_named_as_one(file: &TextFile) -> bool {
    file.path.extension().is_some_and(|own| ["json", "yaml", "yml"].iter().any(|end| own == *end))
}

/// Returns each of the file's documents.
pub fn read(file: &TextFile) -> Result<Vec<Value>> {
    let options = serde_saphyr::options! {
        budget: serde_saphyr::budget! {
            max_depth: limits::MAX_DEPTH,
            max_nodes: limits::MAX_CELLS,
            max_events: 3 * limits::MAX_CELLS,
            max_documents: limits::MAX_ROWS,
            max_aliases: limits::MAX_ALIASES,
            max_anchors: limits::MAX_ALIASES,
            max_merge_keys: limits::MAX_ALIASES,
            max_total_scalar_bytes: MAX_TEXT_BYTES as usize,
            max_recorded_anchor_events: limits::MAX_ALIASED_VALUES,
            // It is usual for all nodes to refer to one anchor.
            enforce_alias_anchor_ratio: false,
        },
        alias_limits: serde_saphyr::alias_limits! {
            max_total_replayed_events: limits::MAX_ALIASED_VALUES,
        },
        // A name such as `007` or `no` must stay as it is written.
        leading_zero_numbers_as_strings: true,
        strict_booleans: true,
        with_snippet: false,
    };
    serde_saphyr::from_str_multiple_with_options(&file.text, options).map_err(|error| {
        let line = error.location().map_or(1, |place| place.line() as usize);
        file.error_on_line(line, explain(&error))
    })
}

fn explain(error: &serde_saphyr::Error) -> anyhow::Error {
    use serde_saphyr::Error::{AliasError, AliasReplayLimitExceeded, Budget};
    let through_aliases = (limits::MAX_ALIASED_VALUES, "values that aliases stand for");
    let (limit, what) = match error {
        AliasError { error, .. } => return explain(error),
        AliasReplayLimitExceeded { .. } => through_aliases,
        Budget { breach, .. } => match breach {
            BudgetBreach::RecordedAnchorEvents { .. } => through_aliases,
            BudgetBreach::Depth { .. } => (limits::MAX_DEPTH, "levels of nesting"),
            BudgetBreach::Aliases { .. }
            | BudgetBreach::Anchors { .. }
            | BudgetBreach::MergeKeys { .. } => (limits::MAX_ALIASES, "aliases"),
            BudgetBreach::Documents { .. } => (limits::MAX_ROWS, "documents"),
            BudgetBreach::ScalarBytes { .. } | BudgetBreach::RecordedAnchorBytes { .. } => {
                (MAX_TEXT_BYTES as usize, "bytes of text")
            }
            _ => (limits::MAX_CELLS, "keys and values"),
        },
        _ => {
            let cause = printable(&error.to_string(), 300);
            return anyhow!("cannot read this as YAML or JSON: {cause}");
        }
    };
    limits::exceeded(limit, what)
}

struct AnyValue;

impl<'de> Visitor<'de> for AnyValue {
    type Value = Value;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("a text, a list or a map")
    }

    fn visit_unit<E: Error>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_none<E: Error>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Value, E> {
        Ok(Value::Text(text.into()))
    }

    fn visit_bool<E: Error>(self, truth: bool) -> Result<Value, E> {
        self.visit_str(&truth.to_string())
    }

    fn visit_i64<E: Error>(self, number: i64) -> Result<Value, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_u64<E: Error>(self, number: u64) -> Result<Value, E> {
        self.visit_str(&number.to_string())
    }

    /// The spelling is lost, as with the MAC `5254000000e2`. So this text passes no check.
    fn visit_f64<E: Error>(self, number: f64) -> Result<Value, E> {
        self.visit_str(&format!("{number:+e}"))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Value, A::Error> {
        let items = std::iter::from_fn(|| list.next_element().transpose());
        items.collect::<Result<_, _>>().map(Value::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Value, A::Error> {
        let mut fields = Vec::new();
        while let Some((key, value)) = map.next_entry::<Spanned<String>, Value>()? {
            let line = key.referenced.line() as usize;
            fields.push(Field { line, key: key.value.into(), value });
        }
        Ok(Value::Map(fields.into()))
    }
}

impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(AnyValue)
    }
}
