//! Moves all that is stored under a group's name to another name.

use anyhow::Result;
use rigboot_formats::Name;
use rigboot_formats::release::SignedRelease;
use rusqlite::Connection;

use super::columns::{Text, change};
use super::secrets;
use crate::model::secret::Audience;

/// `releases` are those that named the group, each signed anew under its old number.
pub fn rename(
    database: &Connection,
    old: &Name,
    new: &Name,
    releases: &[(u32, SignedRelease)],
) -> Result<()> {
    // A node that has not registered yet holds the release with the old name, and so keeps that name.
    let of_boots = "UPDATE boots SET plan = json_set(plan, '$.group', ?2), \
        unapplied = coalesce(unapplied, 'its group has been renamed') \
        WHERE token_hash IS NOT NULL AND plan ->> '$.group' = ?1";
    for statement in [
        "UPDATE pointers SET group_name = ?2 WHERE group_name = ?1",
        "UPDATE rollouts SET course = json_set(course, '$.group', ?2) WHERE course ->> '$.group' = ?1",
        of_boots,
    ] {
        change(database, statement, (Text(old), Text(new)))?;
    }
    secrets::hand_over(database, &Audience::Group(old.clone()), &Audience::Group(new.clone()))?;
    for (number, signed) in releases {
        super::releases::set_signed(database, *number, signed)?;
    }
    Ok(())
}
