//! The API's tokens, and the audit log.

use anyhow::{Result, ensure};
use rigboot_api::{AuditEntry, TokenSummary};
use rigboot_formats::{Hash, Name};
use rusqlite::{Connection, Params};

use super::columns::{Text, change, get, select};

const AUDIT_ENTRIES_KEPT: usize = 1_000_000;

fn tokens(database: &Connection, rest: &str, parameters: impl Params) -> Result<Vec<TokenSummary>> {
    select(database, &format!("SELECT * FROM tokens {rest}"), parameters, |row| {
        Ok(TokenSummary {
            name: get(row, "name")?,
            admin: row.get("admin")?,
            created_ms: row.get("created_ms")?,
        })
    })
}

pub fn all_tokens(database: &Connection) -> Result<Vec<TokenSummary>> {
    tokens(database, "ORDER BY name", [])
}

pub fn token_by_hash(database: &Connection, hash: Hash) -> Result<Option<TokenSummary>> {
    Ok(tokens(database, "WHERE hash = ?", [Text(hash)])?.pop())
}

pub fn add_token(database: &Connection, token: &TokenSummary, hash: Hash) -> Result<()> {
    let values = (Text(&token.name), Text(hash), token.admin, token.created_ms);
    let added = change(database, "INSERT OR IGNORE INTO tokens VALUES (?, ?, ?, ?)", values)?;
    ensure!(
        added == 1,
        "there is a token named {} already; revoke it, or choose another name",
        token.name
    );
    Ok(())
}

pub fn revoke_token(database: &Connection, name: &Name) -> Result<bool> {
    Ok(change(database, "DELETE FROM tokens WHERE name = ?", [Text(name)])? > 0)
}

pub fn audit(
    database: &Connection,
    actor: &str,
    request: &str,
    status: u16,
    now_ms: u64,
) -> Result<()> {
    change(
        database,
        "INSERT INTO audit VALUES (NULL, ?, ?, ?, ?)",
        (now_ms, actor, request, status),
    )
    .map(drop)
}

/// Returns the entries newest first.
pub fn audit_before(database: &Connection, id: i64, limit: usize) -> Result<Vec<AuditEntry>> {
    select(
        database,
        "SELECT * FROM audit WHERE number < ? ORDER BY number DESC LIMIT ?",
        (id, limit),
        |row| {
            Ok(AuditEntry {
                id: row.get("number")?,
                at_ms: row.get("at_ms")?,
                actor: row.get("actor")?,
                request: row.get("request")?,
                status: row.get("status")?,
            })
        },
    )
}

pub(super) fn prune_audit(database: &Connection) -> Result<()> {
    let delete = "DELETE FROM audit WHERE number <= (SELECT max(number) FROM audit) - ?";
    change(database, delete, [AUDIT_ENTRIES_KEPT]).map(drop)
}
