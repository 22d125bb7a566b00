//! Finds out whether the database's file is whole, without changing it.

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rigboot_formats::text::printable;
use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, OpenFlags};

use super::columns::select;
use super::{known_version, migrate, releases};
use crate::model::release::StoredRelease;

#[derive(Clone, Copy)]
pub enum Depth {
    /// This reads every page.
    Quick,
    /// This also compares each index with its table, which takes several times as long.
    Thorough,
}

pub enum Condition {
    Missing,
    /// The file has no tables.
    Blank,
    Damaged(String),
    Whole {
        releases: Vec<StoredRelease>,
        /// It has held a release or a node, so a head has had its keys beside it.
        was_used: bool,
    },
}

impl Condition {
    /// The words follow the name of the database.
    pub fn fault(&self) -> Option<String> {
        match self {
            Self::Missing => Some("is missing".into()),
            Self::Blank => Some("is empty".into()),
            Self::Damaged(how) => Some(format!("is damaged ({how})")),
            Self::Whole { .. } => None,
        }
    }
}

#[derive(Debug)]
struct Damage(String);

impl std::fmt::Display for Damage {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(&self.0)
    }
}

/// Opens the head's database for a command, in a way that wipes out no trace of a loss. Closing it
/// leaves the write-ahead log as it is.
pub fn open_existing(path: &Path) -> Result<Connection> {
    // SQLite would delete the write-ahead log of an empty file, and that may be all that is left.
    ensure!(path.metadata()?.len() > 0, Damage("it is empty".into()));
    let lost = "its newest changes were in its -wal file, which is missing; to go on without them, \
        delete its -shm file";
    ensure!(!has_lost_its_log(path), Damage(lost.into()));
    // A connection that may only read could not undo what a killed first start has left.
    let database = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
    database.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    Ok(database)
}

/// Fails if the condition cannot be told, as for a newer schema or without the right to read.
pub fn examine(path: &Path, depth: Depth) -> Result<Condition> {
    let condition = match path.metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Condition::Missing),
        Err(error) => Err(error.into()),
        Ok(file) if file.len() == 0 => Ok(Condition::Blank),
        Ok(_) => open_existing(path).and_then(|database| read(&database, depth)),
    };
    condition
        .or_else(|error| match is_damage(&error) {
            true => Ok(Condition::Damaged(printable(&error.to_string().replace('\n', " "), 200))),
            false => Err(error),
        })
        .with_context(|| format!("cannot read {}", path.display()))
}

/// The log's index says how many pages the log has, and how many of those the database has too.
/// SQLite itself would forget that, and go on with the older contents.
fn has_lost_its_log(database: &Path) -> bool {
    const PAGES_IN_LOG: u64 = 16;
    const PAGES_COPIED: u64 = 96;
    let beside = |ending| {
        let mut name = database.as_os_str().to_owned();
        name.push(ending);
        name
    };
    let count_at = |offset| {
        let mut bytes = [0; 4];
        File::open(beside("-shm")).ok()?.read_exact_at(&mut bytes, offset).ok()?;
        Some(u32::from_ne_bytes(bytes))
    };
    // Closing the index drops this process's locks on it, so a healthy one is never opened.
    matches!(std::fs::exists(beside("-wal")), Ok(false))
        && count_at(PAGES_IN_LOG)
            .zip(count_at(PAGES_COPIED))
            .is_some_and(|(all, copied)| all > copied)
}

fn is_damage(error: &anyhow::Error) -> bool {
    match error.downcast_ref::<rusqlite::Error>().map(rusqlite::Error::sqlite_error_code) {
        // SQLite gives its general code for a header of an unknown format.
        Some(Some(code)) => {
            matches!(
                code,
                ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase | ErrorCode::Unknown
            )
        }
        // A stored value is not of its type.
        Some(None) => true,
        None => error.is::<Damage>(),
    }
}

fn tables(database: &Connection) -> Result<Vec<String>> {
    select(database, "SELECT name FROM sqlite_schema WHERE type = 'table'", [], |row| row.get(0))
}

fn read(database: &Connection, depth: Depth) -> Result<Condition> {
    database.execute_batch("PRAGMA temp_store = MEMORY; BEGIN")?;
    let version = known_version(database)?;
    let present = tables(database)?;
    if version == 0 {
        ensure!(present.is_empty(), Damage("it has no schema version".into()));
        return Ok(Condition::Blank);
    }
    let pragma = match depth {
        Depth::Quick => "PRAGMA quick_check(1)",
        Depth::Thorough => "PRAGMA integrity_check(1)",
    };
    let verdict: String = database.query_row(pragma, [], |row| row.get(0))?;
    ensure!(verdict == "ok", Damage(verdict));

    let mut model = Connection::open_in_memory()?;
    migrate(&mut model, 0..version)?;
    for table in tables(&model)? {
        ensure!(present.contains(&table), Damage(format!("it lacks the table {table}")));
    }
    let has_rows = |table| {
        let query = format!("SELECT EXISTS (SELECT 1 FROM {table})");
        database.query_one(&query, [], |row| row.get::<_, bool>(0))
    };
    // The first migration gives this table one row, which nothing ever deletes.
    ensure!(has_rows("webhook")?, Damage("its tables have been emptied".into()));
    Ok(Condition::Whole {
        releases: releases::all(database)?,
        was_used: releases::any_was_made(database)? || has_rows("nodes")?,
    })
}
