//! Each boot's proof rounds, and the cards' rates across the fleet.

use anyhow::Result;
use rigboot_api::ProofAttempt;
use rigboot_formats::Mac;
use rigboot_proofs::round::Judgement;
use rusqlite::Connection;

use super::columns::{Text, change, get, select};
use super::{boots, nodes};
use crate::model::boot::BootNumber;

const ATTEMPTS_KEPT_PER_BOOT: usize = 200;
/// The median of fewer cards says nothing.
const CARDS_FOR_A_MEDIAN: usize = 3;

pub fn insert(
    database: &Connection,
    boot: BootNumber,
    device: &str,
    judgement: &Judgement,
    now_ms: u64,
) -> Result<()> {
    change(
        database,
        "INSERT INTO proofs VALUES (NULL, ?, ?, ?, ?)",
        (boot, now_ms, device, Text(judgement)),
    )?;
    let prune = "DELETE FROM proofs WHERE number IN (SELECT number FROM proofs WHERE boot = ? ORDER BY number DESC LIMIT -1 OFFSET ?)";
    change(database, prune, (boot, ATTEMPTS_KEPT_PER_BOOT)).map(drop)
}

/// Makes the node's results since its last pass suspect.
pub fn note_wrong(database: &Connection, mac: Mac) -> Result<()> {
    let records = boots::of_node(database, mac)?.into_iter().map(|boot| boot.proof);
    let passes = records.filter(|record| record.passed == Some(true));
    let last_pass_ms = passes.filter_map(|record| record.concluded_ms).max();
    nodes::change_hardware(database, mac, |hardware| {
        hardware.note_wrong(last_pass_ms);
        Ok(())
    })
}

/// Returns the attempts oldest first.
pub fn of_boot(database: &Connection, boot: BootNumber) -> Result<Vec<ProofAttempt>> {
    select(database, "SELECT * FROM proofs WHERE boot = ? ORDER BY number", [boot], |row| {
        Ok(ProofAttempt {
            at_ms: row.get("at_ms")?,
            device: row.get("device")?,
            result: get::<Judgement>(row, "judgement")?.into(),
        })
    })
}

pub fn replace_rates(database: &Connection, mac: Mac, rates: &[(String, f64)]) -> Result<()> {
    change(database, "DELETE FROM rates WHERE mac = ?", [Text(mac)])?;
    rates.iter().try_for_each(|(kind, rate)| {
        change(database, "INSERT INTO rates VALUES (?, ?, ?)", (Text(mac), kind, rate)).map(drop)
    })
}

pub fn median_rate(database: &Connection, kind: &str) -> Result<Option<f64>> {
    let middle = "WITH own (cards) AS (SELECT count(*) FROM rates WHERE kind = ?1) \
        SELECT rate FROM rates WHERE kind = ?1 AND (SELECT cards FROM own) >= ?2 ORDER BY rate LIMIT 1 OFFSET (SELECT cards / 2 FROM own)";
    Ok(select(database, middle, (kind, CARDS_FOR_A_MEDIAN), |row| row.get(0))?.pop())
}

pub fn kinds(database: &Connection) -> Result<Vec<String>> {
    select(database, "SELECT DISTINCT kind FROM rates", [], |row| row.get(0))
}
