//! Each node's last boots, and their events.

use std::net::Ipv4Addr;

use anyhow::{Context, Result};
use rigboot_api::{EventKind, TimedEvent};
use rigboot_formats::text::printable;
use rigboot_formats::wire::{
    BootEvent, Inventory, MAX_DETAIL_CHARS, MAX_EVENTS_PER_BOOT, Stage, StageOutcome, Unit,
};
use rigboot_formats::{BootId, Hash, Mac};
use rusqlite::{Connection, Params};

use super::columns::{Text, change, get, get_optional, select};
use super::{event_log, nodes};
use crate::clock::is_recent;
use crate::model::boot::{Boot, BootNumber, Milestone, ShutdownOrder};
use crate::model::event::NewEvent;
use crate::model::history::BootHistory;
use crate::model::plan::BootPlan;
use crate::model::proof::ProofRecord;

const BOOTS_KEPT: usize = 10;
/// Firmware that asks again within this time is still in the same boot.
const FIRMWARE_TIME_MS: u64 = 10 * 60 * 1000;

fn boots(database: &Connection, condition: &str, parameters: impl Params) -> Result<Vec<Boot>> {
    select(database, &format!("SELECT * FROM boots WHERE {condition}"), parameters, |row| {
        Ok(Boot {
            number: row.get("number")?,
            id: get(row, "id")?,
            mac: get(row, "mac")?,
            started_ms: row.get("started_ms")?,
            updated_ms: row.get("updated_ms")?,
            address: get_optional(row, "address")?,
            plan: get_optional(row, "plan")?,
            inventory: get_optional(row, "inventory")?,
            stage: get_optional(row, "stage")?,
            problem: row.get::<_, Option<String>>("refusal")?.or(row.get("problem")?),
            proof: get(row, "proof")?,
            milestone: get_optional(row, "milestone")?,
            units: get(row, "units")?,
            unapplied: row.get("unapplied")?,
            shutdown: get_optional(row, "ending")?,
        })
    })
}

pub fn by_number(database: &Connection, number: BootNumber) -> Result<Boot> {
    boots(database, "number = ?", [number])?.pop().context("the boot is no longer on record")
}

pub fn by_id(database: &Connection, id: BootId) -> Result<Option<Boot>> {
    Ok(boots(database, "id = ?", [Text(id)])?.pop())
}

pub fn by_token_hash(database: &Connection, hash: Hash) -> Result<Option<Boot>> {
    Ok(boots(database, "token_hash = ?", [Text(hash)])?.pop())
}

/// Returns the node's boots, newest first.
pub fn of_node(database: &Connection, mac: Mac) -> Result<Vec<Boot>> {
    boots(database, "mac = ? ORDER BY number DESC", [Text(mac)])
}

/// Leaves out the boot that is `beginning`.
pub fn history(
    database: &Connection,
    mac: Mac,
    beginning: Option<BootNumber>,
    now_ms: u64,
) -> Result<BootHistory> {
    let forgiven = nodes::forgiven_boot(database, mac)?;
    Ok(BootHistory::new(of_node(database, mac)?, forgiven, beginning, now_ms))
}

/// Returns the boots oldest first.
pub fn latest_of_each_node(database: &Connection) -> Result<Vec<Boot>> {
    boots(database, "number IN (SELECT max(number) FROM boots GROUP BY mac) ORDER BY number", [])
}

/// Shows `look` the last inventory of each node that has registered, and returns what it finds.
pub fn search_inventories<T>(
    database: &Connection,
    look: impl Fn(Mac, &Inventory) -> Option<T>,
) -> Result<Vec<T>> {
    let query = "SELECT mac, inventory FROM boots WHERE number IN \
        (SELECT max(number) FROM boots WHERE inventory IS NOT NULL GROUP BY mac)";
    let found =
        select(database, query, [], |row| Ok(look(get(row, "mac")?, &get(row, "inventory")?)))?;
    Ok(found.into_iter().flatten().collect())
}

pub fn latest(database: &Connection, mac: Mac) -> Result<Option<Boot>> {
    Ok(boots(database, "mac = ? ORDER BY number DESC LIMIT 1", [Text(mac)])?.pop())
}

/// A boot whose agent is `connected` outranks a later one, which may be a forged MAC's.
pub fn current(
    database: &Connection,
    mac: Mac,
    connected: Option<BootNumber>,
) -> Result<Option<Boot>> {
    match connected {
        Some(number) => Ok(boots(database, "number = ?", [number])?.pop()),
        None => latest(database, mac),
    }
}

pub fn has_registered(database: &Connection, mac: Mac) -> Result<bool> {
    let query = "SELECT 1 FROM boots WHERE mac = ? AND token_hash IS NOT NULL";
    Ok(!select(database, query, [Text(mac)], |_| Ok(()))?.is_empty())
}

/// Returns the boot that the node's firmware is in, or begins one. A node's first boot enrols it.
pub fn in_firmware(
    database: &Connection,
    mac: Mac,
    address: Option<Ipv4Addr>,
    now_ms: u64,
) -> Result<Boot> {
    let number = match latest(database, mac)?
        .filter(|boot| boot.plan.is_none() && is_recent(boot.updated_ms, FIRMWARE_TIME_MS, now_ms))
    {
        Some(boot) => boot.number,
        None => {
            nodes::enrol(database, mac, now_ms)?;
            let prune = "DELETE FROM boots WHERE token_hash IS NULL AND number IN \
                (SELECT number FROM boots WHERE mac = ? ORDER BY number DESC LIMIT -1 OFFSET ?)";
            change(database, prune, (Text(mac), BOOTS_KEPT - 1))?;
            let insert =
                "INSERT INTO boots (id, mac, started_ms, updated_ms) VALUES (?1, ?2, ?3, ?3)";
            change(database, insert, (Text(BootId::random()?), Text(mac), now_ms))?;
            database.last_insert_rowid()
        }
    };
    address.map(|address| set_address(database, number, address)).transpose()?;
    by_number(database, number)
}

pub fn set_address(database: &Connection, boot: BootNumber, address: Ipv4Addr) -> Result<()> {
    change(
        database,
        "UPDATE boots SET address = ?1 WHERE number = ?2 AND address IS NOT ?1",
        (Text(address), boot),
    )
    .map(drop)
}

pub fn set_plan(
    database: &Connection,
    boot: BootNumber,
    plan: &BootPlan,
    environment: &[u8],
) -> Result<()> {
    change(
        database,
        "INSERT OR IGNORE INTO environments VALUES (?, ?)",
        (Text(plan.settings.environment.hash), environment),
    )?;
    change(database, "UPDATE boots SET plan = ? WHERE number = ?", (Text(plan), boot)).map(drop)
}

pub fn environment(database: &Connection, hash: Hash) -> Result<Option<Vec<u8>>> {
    Ok(select(database, "SELECT body FROM environments WHERE hash = ?", [Text(hash)], |row| {
        row.get(0)
    })?
    .pop())
}

pub fn drop_unused_environments(database: &Connection) -> Result<()> {
    let delete = "DELETE FROM environments WHERE hash NOT IN \
        (SELECT plan ->> '$.environment.hash' FROM boots WHERE plan IS NOT NULL)";
    change(database, delete, []).map(drop)
}

/// Voids the node's earlier token.
pub fn set_token(database: &Connection, boot: &Boot, token_hash: Hash) -> Result<()> {
    change(database, "UPDATE boots SET token_hash = NULL WHERE mac = ?", [Text(boot.mac)])?;
    change(
        database,
        "UPDATE boots SET token_hash = ? WHERE number = ?",
        (Text(token_hash), boot.number),
    )
    .map(drop)
}

pub fn set_inventory(database: &Connection, boot: BootNumber, inventory: &Inventory) -> Result<()> {
    change(
        database,
        "UPDATE boots SET inventory = ?1 WHERE number = ?2 AND inventory IS NOT ?1",
        (Text(inventory), boot),
    )
    .map(drop)
}

pub fn set_units(database: &Connection, boot: BootNumber, units: &[Unit]) -> Result<()> {
    change(
        database,
        "UPDATE boots SET units = ?1 WHERE number = ?2 AND units != ?1",
        (Text(units), boot),
    )
    .map(drop)
}

pub fn set_unapplied(database: &Connection, boot: BootNumber, why: Option<&str>) -> Result<()> {
    change(database, "UPDATE boots SET unapplied = ? WHERE number = ?", (why, boot)).map(drop)
}

pub fn set_shutdown(
    database: &Connection,
    boot: BootNumber,
    order: Option<ShutdownOrder>,
) -> Result<()> {
    change(database, "UPDATE boots SET ending = ? WHERE number = ?", (Text(order), boot)).map(drop)
}

pub fn set_proof(database: &Connection, boot: BootNumber, record: &ProofRecord) -> Result<()> {
    change(database, "UPDATE boots SET proof = ? WHERE number = ?", (Text(record), boot)).map(drop)
}

/// A failed proof is the only way in which a boot goes back a stage.
pub fn set_verdict(
    database: &Connection,
    boot: BootNumber,
    problem: Option<&String>,
) -> Result<()> {
    let stage = if problem.is_some() { Stage::Ready } else { Stage::Proved };
    change(
        database,
        "UPDATE boots SET stage = ?, problem = ? WHERE number = ?",
        (Text(stage), problem, boot),
    )
    .map(drop)
}

/// Keeps a boot that is getting on from being taken for stalled.
pub fn touch(database: &Connection, boot: BootNumber, now_ms: u64) -> Result<()> {
    change(database, "UPDATE boots SET updated_ms = ? WHERE number = ?", (now_ms, boot)).map(drop)
}

pub fn set_milestone(database: &Connection, boot: BootNumber, milestone: Milestone) -> Result<()> {
    change(
        database,
        "UPDATE boots SET milestone = ?1 WHERE number = ?2 AND milestone IS NOT ?1",
        (Text(milestone), boot),
    )
    .map(drop)
}

/// `place` is the event's place in the node's report, or `None` for the head's own. Returns the
/// event as stored, unless it is a repeat.
pub fn add_event(
    database: &Connection,
    boot: BootNumber,
    place: Option<usize>,
    event: &BootEvent,
    now_ms: u64,
) -> Result<Option<BootEvent>> {
    let event = BootEvent {
        detail: printable(&event.detail, MAX_DETAIL_CHARS),
        uptime_ms: event.uptime_ms.map(|ms| ms.min(1 << 50)),
        ..*event
    };
    // The head's verdicts have twice the limit of its other events, so notes never crowd them out.
    let insert = "INSERT OR IGNORE INTO events SELECT NULL, ?1, ?2, ?3, ?4, ?5, ?6, ?7 WHERE ?2 IS NOT NULL OR (\
        NOT EXISTS (SELECT 1 FROM events WHERE boot = ?1 AND place IS NULL AND detail = ?6) \
        AND (SELECT count(*) FROM events WHERE boot = ?1 AND place IS NULL) < ?8 * iif(?4 = 'proved' AND ?5 != 'note', 2, 1))";
    let values = (
        boot,
        place,
        now_ms,
        Text(event.stage),
        Text(event.outcome),
        &event.detail,
        event.uptime_ms,
        MAX_EVENTS_PER_BOOT,
    );
    if change(database, insert, values)? == 0 {
        return Ok(None);
    }
    let Boot { mut stage, mut problem, mac, .. } = by_number(database, boot)?;
    let what =
        if event.outcome == StageOutcome::Note { "note".into() } else { event.stage.to_string() };
    let failure = event.outcome == StageOutcome::Failed;
    let detail = event.detail.clone();
    let logged = NewEvent { kind: EventKind::Boot, mac: Some(mac), what, detail, failure };
    event_log::add(database, &logged, now_ms)?;
    match event.outcome {
        StageOutcome::Reached if Some(event.stage) > stage => {
            stage = Some(event.stage);
            problem = None;
        }
        StageOutcome::Failed if Some(event.stage) > stage => problem = Some(event.detail.clone()),
        _ => {}
    }
    change(
        database,
        "UPDATE boots SET stage = ?, problem = ?, updated_ms = ? WHERE number = ?",
        (Text(stage), problem, now_ms, boot),
    )?;
    Ok(Some(event))
}

pub fn events(database: &Connection, boot: BootNumber) -> Result<Vec<TimedEvent>> {
    select(database, "SELECT * FROM events WHERE boot = ? ORDER BY number", [boot], |row| {
        Ok(TimedEvent {
            at_ms: row.get("at_ms")?,
            stage: get(row, "stage")?,
            outcome: get(row, "outcome")?,
            detail: row.get("detail")?,
            uptime_ms: row.get("uptime_ms")?,
        })
    })
}
