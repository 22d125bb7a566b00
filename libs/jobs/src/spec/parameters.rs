//! The `[parameters]` table. Its lists make a sweep, with a subtask for each combination of values.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use rigboot_formats::environment::is_variable_name;
use rigboot_formats::text::TextFile;
use serde::Deserialize;
use toml::{Spanned, Value};

use super::values::MAX_SUBTASKS;

const MAX_PARAMETER_BYTES: usize = 32_000;

/// A parameter's value, as text.
#[derive(Deserialize)]
#[serde(try_from = "Value")]
enum Parameter {
    Fixed(String),
    Swept(Vec<String>),
}

impl TryFrom<Value> for Parameter {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let text_of = |value| match value {
            Value::String(text) if !text.contains('\0') => Ok(text),
            Value::Integer(_) | Value::Float(_) | Value::Boolean(_) => Ok(value.to_string()),
            _ => Err("a parameter is a text, a number, true or false, or a list of those"),
        };
        match value {
            Value::Array(values) if values.is_empty() => Err("a list needs at least one value"),
            Value::Array(values) => {
                values.into_iter().map(text_of).collect::<Result<_, _>>().map(Self::Swept)
            }
            value => text_of(value).map(Self::Fixed),
        }
    }
}

#[derive(Default, Deserialize)]
pub struct Parameters(BTreeMap<Spanned<String>, Parameter>);

pub type Values<'a> = BTreeMap<&'a str, &'a str>;

pub fn as_variables(values: Values<'_>) -> BTreeMap<String, String> {
    let variable =
        |(name, value): (&str, &str)| (format!("PARAMETER_{}", name.to_uppercase()), value.into());
    values.into_iter().map(variable).collect()
}

impl Parameters {
    pub(super) fn check(&self, file: &TextFile) -> Result<()> {
        let mut variables = BTreeSet::new();
        let (mut bytes, mut combinations) = (0, 1);
        for (name, parameter) in &self.0 {
            let fault = |message: &str| file.error_at(name.span().start, message);
            let name = name.get_ref();
            let values = match parameter {
                Parameter::Fixed(value) => std::slice::from_ref(value),
                Parameter::Swept(values) => values,
            };
            bytes += name.len() + values.iter().map(String::len).sum::<usize>();
            combinations *= values.len();
            ensure!(is_variable_name(name), fault("a parameter's name is letters, digits and _"));
            ensure!(variables.insert(name.to_uppercase()), fault("it is set twice, in other case"));
            ensure!(
                bytes <= MAX_PARAMETER_BYTES,
                fault("parameters are limited to 32 kB; use an input")
            );
            ensure!(
                combinations <= MAX_SUBTASKS as usize,
                fault(&format!("the lists make over {MAX_SUBTASKS} combinations; shorten one"))
            );
        }
        Ok(())
    }

    pub fn lists(&self) -> impl DoubleEndedIterator<Item = (&str, &[String])> {
        self.0.iter().filter_map(|(name, parameter)| match parameter {
            Parameter::Swept(values) => Some((name.get_ref().as_str(), &values[..])),
            Parameter::Fixed(_) => None,
        })
    }

    /// Returns `None` if there is no list.
    pub(super) fn combinations(&self) -> Option<u32> {
        self.lists().map(|(_, values)| values.len() as u32).reduce(u32::saturating_mul)
    }

    pub(super) fn fixed(&self) -> Values<'_> {
        let fixed = self.0.iter().filter_map(|(name, parameter)| match parameter {
            Parameter::Fixed(value) => Some((name.get_ref().as_str(), value.as_str())),
            Parameter::Swept(_) => None,
        });
        fixed.collect()
    }

    /// Returns one value of each list. The list with the last name changes fastest, and after the
    /// last combination they begin again.
    pub(super) fn combination(&self, place: u32) -> Values<'_> {
        let mut rest = place as usize;
        let mut chosen = Values::new();
        for (name, values) in self.lists().rev() {
            chosen.insert(name, &values[rest % values.len()]);
            rest /= values.len();
        }
        chosen
    }
}
