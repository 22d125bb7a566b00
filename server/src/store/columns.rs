//! Stores our types in columns as their JSON does: a string bare, anything else as JSON text.

use rusqlite::types::{Assign, FromSql, FromSqlError, FromSqlResult, Null, ToSql, ValueRef};
use rusqlite::{Error, Row};
use serde::Serialize;
use serde::de::{DeserializeOwned, IntoDeserializer};

pub struct Text<T>(pub T);

impl<T: Serialize> ToSql for Text<T> {
    fn to_sql(&self, column: Assign) -> rusqlite::Result<()> {
        match serde_json::to_value(&self.0)
            .map_err(|error| Error::ToSqlConversionFailure(error.into()))?
        {
            serde_json::Value::Null => Null.to_sql(column),
            serde_json::Value::String(text) => text.to_sql(column),
            other => other.to_string().to_sql(column),
        }
    }
}

impl<T: DeserializeOwned> FromSql for Text<T> {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        let text = value.as_str()?;
        let parsed = if text.starts_with(['{', '[']) {
            serde_json::from_str(text)
        } else {
            T::deserialize(text.into_deserializer())
        };
        parsed.map(Self).map_err(|error| FromSqlError::Other(error.into()))
    }
}

pub fn get<T: DeserializeOwned>(row: &Row<'_>, column: &str) -> rusqlite::Result<T> {
    row.get(column).map(|Text(value)| value)
}

pub fn get_optional<T: DeserializeOwned>(
    row: &Row<'_>,
    column: &str,
) -> rusqlite::Result<Option<T>> {
    Ok(row.get::<_, Option<Text<T>>>(column)?.map(|Text(value)| value))
}

pub fn select<T>(
    database: &rusqlite::Connection,
    query: &str,
    parameters: impl rusqlite::Params,
    read: impl FnMut(&Row<'_>) -> rusqlite::Result<T>,
) -> anyhow::Result<Vec<T>> {
    Ok(database.prepare_cached(query)?.query_map(parameters, read)?.collect::<Result<_, _>>()?)
}

/// Returns the number of rows changed.
pub fn change(
    database: &rusqlite::Connection,
    statement: &str,
    parameters: impl rusqlite::Params,
) -> anyhow::Result<usize> {
    Ok(database.prepare_cached(statement)?.execute(parameters)?)
}
