//! Merges users and groups. Plugins are built apart, so two may give their users the same ID. Users
//! are matched by name, and the later plugin's user and its files get another ID.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};

use crate::records::RecordTable;

const NUMBER_FIELD: usize = 2;
/// This field holds a user's group, or a group's members.
const FOURTH_FIELD: usize = 3;
const FIRST_REGULAR_ID: u32 = 1000;

/// Maps a plugin's own user and group IDs to those on this node.
#[derive(Default)]
pub struct Renumbering {
    users: BTreeMap<u32, u32>,
    groups: BTreeMap<u32, u32>,
}

fn number(record: &str, index: usize) -> Result<u32> {
    (record.split(':').nth(index).and_then(|field| field.parse().ok()))
        .with_context(|| format!("the account {record:?} lacks a number"))
}

fn with_field(record: &str, index: usize, value: &str) -> String {
    let fields = record.split(':').enumerate();
    Vec::from_iter(fields.map(|(at, field)| if at == index { value } else { field })).join(":")
}

pub fn members_of(group: &str) -> impl Iterator<Item = String> {
    let list = group.split(':').nth(FOURTH_FIELD).unwrap_or_default();
    list.split(',').filter(|name| !name.is_empty()).map(String::from)
}

pub fn with_members(group: &str, members: &BTreeSet<String>) -> String {
    with_field(group, FOURTH_FIELD, &Vec::from_iter(members.iter().map(String::as_str)).join(","))
}

fn renumber(incoming: &mut [String], present: &RecordTable<'_>) -> Result<BTreeMap<u32, u32>> {
    let numbers = |records: &[String]| {
        BTreeSet::from_iter(records.iter().filter_map(|record| number(record, NUMBER_FIELD).ok()))
    };
    let mut taken = numbers(&present.records);
    let requested = numbers(incoming);
    let mut moves = BTreeMap::new();
    // An ID never becomes free again, so each search goes on where the last one ended.
    let (mut system_ids, mut regular_ids) =
        ((100..FIRST_REGULAR_ID).rev(), FIRST_REGULAR_ID..60_000);
    for record in incoming {
        let own = number(record, NUMBER_FIELD)?;
        let free = |number: &u32| !taken.contains(number) && !requested.contains(number);
        let given = match present.position(record.split(':').next().unwrap_or_default()) {
            Some(index) => number(&present.records[index], NUMBER_FIELD)?,
            None if own == 0 || !taken.contains(&own) => own,
            None if own < FIRST_REGULAR_ID => {
                system_ids.find(free).context("no system ID is free")?
            }
            None => regular_ids.find(free).context("no user ID is free")?,
        };
        taken.insert(given);
        moves.entry(own).or_insert(given);
        *record = with_field(record, NUMBER_FIELD, &given.to_string());
    }
    Ok(moves)
}

fn moved(moves: &BTreeMap<u32, u32>, number: u32) -> u32 {
    moves.get(&number).copied().unwrap_or(number)
}

impl Renumbering {
    pub fn admit_groups(
        &mut self,
        incoming: &mut [String],
        present: &RecordTable<'_>,
    ) -> Result<()> {
        self.groups = renumber(incoming, present)?;
        Ok(())
    }

    pub fn admit_users(
        &mut self,
        incoming: &mut [String],
        present: &RecordTable<'_>,
    ) -> Result<()> {
        self.users = renumber(incoming, present)?;
        for record in incoming {
            let group = moved(&self.groups, number(record, FOURTH_FIELD)?);
            *record = with_field(record, FOURTH_FIELD, &group.to_string());
        }
        Ok(())
    }

    pub fn owner(&self, uid: u32, gid: u32) -> (u32, u32) {
        (moved(&self.users, uid), moved(&self.groups, gid))
    }
}
