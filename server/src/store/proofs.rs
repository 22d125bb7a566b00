use std::time::Duration;

use anyhow::Result;
use rigboot_proofs::pog::round::{Judgement, Verdict};
use rigboot_proofs::pog::task::Size;
use rusqlite::Connection;

use super::boots::BootNumber;
use super::columns::{Text, change, get, select};
use crate::api::types::ProofAttempt;

pub fn insert(
    database: &Connection,
    boot: BootNumber,
    device: &str,
    judgement: &Judgement,
    deadline: Option<Duration>,
    now_ms: u64,
) -> Result<()> {
    let microseconds = |time: Option<Duration>| time.map(|time| time.as_micros() as u64);
    let Judgement { verdict, cause, size, took } = judgement;
    let insert = "INSERT INTO proofs VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)";
    change(
        database,
        insert,
        (
            boot,
            now_ms,
            device,
            Text(verdict),
            cause,
            size.get(),
            microseconds(*took),
            microseconds(deadline),
        ),
    )
    .map(drop)
}

/// Oldest first.
pub fn of_boot(database: &Connection, boot: BootNumber) -> Result<Vec<ProofAttempt>> {
    select(database, "SELECT * FROM proofs WHERE boot = ? ORDER BY number", [boot], |row| {
        let seconds = |column| {
            Ok::<_, rusqlite::Error>(
                row.get::<_, Option<u64>>(column)?.map(|time| time as f64 / 1e6),
            )
        };
        let (verdict, size, took) = (get(row, "verdict")?, row.get("size")?, seconds("took_us")?);
        let correct = matches!(verdict, Verdict::Pass | Verdict::Slow);
        Ok(ProofAttempt {
            at_ms: row.get("at_ms")?,
            device: row.get("device")?,
            verdict,
            cause: row.get("cause")?,
            size,
            seconds: took,
            deadline_seconds: seconds("deadline_us")?,
            operations_per_second: took
                .filter(|&took| correct && took > 0.0)
                .map(|took| Size::at_most(size).operations() / took),
        })
    })
}
