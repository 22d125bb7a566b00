//! Host lists as Slurm and pdsh write them: `rig[001-240,300],spare`.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};

const MAX_NAMES: usize = 200_000;
const MAX_DIGITS: usize = 9;
const MAX_NAME_BYTES: usize = 100;

/// The list's items, which commas outside brackets separate.
pub fn items(list: &str) -> impl Iterator<Item = &str> {
    let mut inside = false;
    let separates = move |character| {
        inside = character == '[' || (inside && character != ']');
        character == ',' && !inside
    };
    list.split(separates).map(str::trim).filter(|item| !item.is_empty())
}

/// Every name that the list stands for, in its order.
pub fn expand(list: &str) -> Result<Vec<String>> {
    let mut all = Vec::new();
    for item in items(list) {
        let names = expand_item(item, MAX_NAMES - all.len());
        all.extend(names.with_context(|| format!("{:?} is no host list", shortened(item)))?);
    }
    Ok(all)
}

fn shortened(item: &str) -> String {
    item.chars().take(MAX_NAME_BYTES).collect()
}

fn expand_item(mut rest: &str, room: usize) -> Result<Vec<String>> {
    let mut names = vec![String::new()];
    loop {
        let (fixed, tail) = rest.split_once('[').map_or((rest, None), |(a, b)| (a, Some(b)));
        ensure!(!fixed.contains(']'), "a [ is missing");
        let longest = names.iter().map(String::len).max().unwrap_or(0);
        ensure!(longest + fixed.len() <= MAX_NAME_BYTES, "its names are too long");
        ensure!(names.len() <= room, "it stands for over {MAX_NAMES} names");
        names.iter_mut().for_each(|name| name.push_str(fixed));
        let Some(tail) = tail else { return Ok(names) };
        let (ranges, after) = tail.split_once(']').context("a ] is missing")?;
        let numbers = numbers(ranges, room / names.len())?;
        let numbered = |name| numbers.iter().map(move |number| format!("{name}{number}"));
        names = names.iter().flat_map(numbered).collect();
        rest = after;
    }
}

fn numbers(ranges: &str, room: usize) -> Result<Vec<String>> {
    let mut numbers = Vec::new();
    for range in ranges.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let number = |text: &str| {
            let digits = Some(text.trim()).filter(|digits| digits.len() <= MAX_DIGITS);
            digits.and_then(|digits| digits.parse::<usize>().ok())
        };
        let (from, to) = number(first).zip(number(last)).context("write it as rig[001-240,300]")?;
        ensure!(from <= to, "a range ends before it starts");
        ensure!(numbers.len() + (to - from) < room, "it stands for over {MAX_NAMES} names");
        numbers.extend((from..=to).map(|number| format!("{number:0w$}", w = first.trim().len())));
    }
    Ok(numbers)
}

/// Writes the shortest host list for these names, with at most one pair of brackets in each item.
pub fn fold<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let mut by_stem: BTreeMap<(&str, usize), Vec<u32>> = BTreeMap::new();
    for name in names {
        let stem = name.trim_end_matches(|character: char| character.is_ascii_digit());
        // A longer run of digits is probably a MAC address, which reads better unfolded.
        let digits = &name[stem.len()..];
        match digits.parse().ok().filter(|_| digits.len() <= MAX_DIGITS) {
            Some(number) => by_stem.entry((stem, digits.len())).or_default().push(number),
            None => {
                by_stem.entry((name, 0)).or_default();
            }
        }
    }
    let item = |((stem, width), mut numbers): ((&str, usize), Vec<u32>)| {
        numbers.sort_unstable();
        numbers.dedup();
        let range = |run: &[u32]| match run {
            [first, .., last] => format!("{first:0width$}-{last:0width$}"),
            _ => format!("{:0width$}", run[0]),
        };
        let ranges = Vec::from_iter(numbers.chunk_by(|a, b| a + 1 == *b).map(range)).join(",");
        if numbers.len() > 1 { format!("{stem}[{ranges}]") } else { format!("{stem}{ranges}") }
    };
    Vec::from_iter(by_stem.into_iter().map(item)).join(",")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn ranges_keep_their_zeros_and_multiply() {
        assert_eq!(
            expand("rig[008-010,7], spare").unwrap().join(" "),
            "rig008 rig009 rig010 rig7 spare"
        );
        assert_eq!(expand("r[1-2]n[9-10]").unwrap().join(" "), "r1n9 r1n10 r2n9 r2n10");
        assert_eq!(
            fold(["rig003", "spare", "rig001", "rig002", "rig009"]),
            "rig[001-003,009],spare"
        );
    }

    #[test]
    fn a_faulty_or_vast_list_is_refused() {
        for (list, cause) in [
            ("rig[1-", "a ] is missing"),
            ("rig1]", "a [ is missing"),
            ("rig[a-b]", "write it as"),
            ("rig[9-1]", "ends before"),
            ("rig[0-999999999]", "over 200000"),
            ("a[0-999][0-999]", "over 200000"),
            ("a[1-200000],b", "over 200000"),
        ] {
            let error = format!("{:#}", expand(list).unwrap_err());
            assert!(error.contains(cause), "{error}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn folding_loses_no_name(names in prop::collection::btree_set("[ab-]{0,2}[0-9]{0,11}x?[01]?", 0..20)) {
            let names = Vec::from_iter(names.into_iter().filter(|name| !name.is_empty()));
            let mut again = expand(&fold(names.iter().map(String::as_str))).unwrap();
            again.sort();
            prop_assert_eq!(again, names);
        }

        #[test]
        fn no_bracket_survives(list in "[aé0-9,\\[\\] -]{0,12}") {
            prop_assert!(!expand(&list).unwrap_or_default().concat().contains(['[', ']']));
        }
    }
}
