//! The `host` blocks in the settings of ISC's DHCP server.

use anyhow::{Result, anyhow, bail, ensure};
use rigboot_formats::text::TextFile;

use super::dnsmasq::{OTHER_FILE, REFUSED};
use super::entry::Entry;
use super::{Format, Inventory, Key, limits};

pub(super) const FORMAT: Format = Format {
    name: "the settings of ISC's DHCP server",
    sources: &[
        (Key::Mac, "hardware ethernet"),
        (Key::Name, "option host-name, or else the host's name"),
        (Key::Address, "fixed-address"),
    ],
    is_format_of: |file| {
        let mut recent = ["", ""];
        tokens(&file.text).any(|(_, token)| {
            let [first, second] = recent;
            recent = [second, token];
            first.eq_ignore_ascii_case("host") && !second.contains(['{', ';']) && token == "{"
        })
    },
    read,
};

const NAMED_ADDRESS: &str = "imported without its address, because fixed-address is a DNS name";
/// A longer statement is a list of options, of which only the start is looked at.
const MAX_WORDS: usize = 100;

/// Returns the words, strings and punctuation with their lines. A string keeps its quotes.
fn tokens(text: &str) -> impl Iterator<Item = (usize, &str)> {
    (1..).zip(text.lines()).flat_map(|(number, mut rest)| {
        std::iter::from_fn(move || {
            rest = rest.trim_start_matches(|letter: char| letter.is_whitespace() || letter == ',');
            let length = match rest.chars().next().filter(|&first| first != '#')? {
                '{' | '}' | ';' => Some(1),
                '"' => {
                    let mut is_escaped = false;
                    let end = rest[1..].find(|letter| {
                        let ends = letter == '"' && !is_escaped;
                        is_escaped = letter == '\\' && !is_escaped;
                        ends
                    });
                    end.map(|end| end + 2)
                }
                _ => rest.find(|letter: char| letter.is_whitespace() || "{};,#\"".contains(letter)),
            };
            let token;
            (token, rest) = rest.split_at(length.unwrap_or(rest.len()));
            Some((number, token))
        })
    })
}

#[derive(Default)]
struct Block<'a> {
    line: usize,
    /// This is the name after `host`. The other kinds of block have none.
    host: Option<&'a str>,
    host_name: Option<&'a str>,
    mac: Option<&'a str>,
    addresses: Option<String>,
    may_not_boot: bool,
}

fn read(file: &TextFile, inventory: &mut Inventory) -> Result<Vec<Entry>> {
    let mut entries = Vec::new();
    let mut open = Vec::<Block<'_>>::new();
    let (mut line, mut words) = (1, Vec::new());
    for (number, token) in tokens(&file.text) {
        if words.is_empty() {
            line = number;
        }
        let at_line = |error: anyhow::Error| file.error_on_line(line, error);
        match token {
            "{" => open.push(open_block(line, &words, &open).map_err(at_line)?),
            ";" if words.first().is_some_and(|word| word.eq_ignore_ascii_case("include")) => {
                inventory.note(OTHER_FILE, line, &words.join(" "));
            }
            ";" => {
                if let Err(error) = apply(&words, open.last_mut()) {
                    inventory.fault(line, error);
                }
            }
            "}" if !words.is_empty() => return Err(at_line(missing_semicolon())),
            "}" => {
                let block =
                    open.pop().ok_or_else(|| at_line(anyhow!("this `}}` closes nothing")))?;
                if let Some(entry) = as_entry(&block, inventory) {
                    entry.add_to(&mut entries, file)?;
                }
            }
            word => {
                words.extend((words.len() < MAX_WORDS).then(|| word.trim_matches('"')));
                continue;
            }
        }
        words.clear();
    }
    match open.last() {
        Some(block) => Err(file.error_on_line(block.line, "this block is not closed; add its `}`")),
        None if !words.is_empty() => Err(file.error_on_line(line, missing_semicolon())),
        None => Ok(entries),
    }
}

fn missing_semicolon() -> anyhow::Error {
    anyhow!("this statement does not end; add its `;`")
}

fn open_block<'a>(line: usize, words: &[&'a str], open: &[Block<'_>]) -> Result<Block<'a>> {
    ensure!(open.len() < limits::MAX_DEPTH, limits::exceeded(open.len(), "levels of nesting"));
    let is_host = |word: &&str| word.eq_ignore_ascii_case("host");
    let host = match words {
        [first, name] if is_host(first) => Some(*name),
        [first, ..] if is_host(first) => bail!("write this as `host NAME {{`"),
        [.., last_but_one, _] if is_host(last_but_one) => return Err(missing_semicolon()),
        _ => None,
    };
    if let Some(outer) = open.iter().find(|block| block.host.and(host).is_some()) {
        bail!("the host on line {} is not closed; add its `}}`", outer.line);
    }
    // A group passes its settings on to its hosts.
    let may_not_boot = open.last().is_some_and(|outer| outer.may_not_boot);
    Ok(Block { line, host, may_not_boot, ..Block::default() })
}

fn apply<'a>(words: &[&'a str], block: Option<&mut Block<'a>>) -> Result<()> {
    let lower = Vec::from_iter(words.iter().map(|word| word.to_lowercase()));
    let lower = Vec::from_iter(lower.iter().map(String::as_str));
    let Some(block) = block else {
        ensure!(!lower.starts_with(&["hardware"]), "this stands outside any `host` block");
        return Ok(());
    };
    let swallows_another = lower.iter().skip(1).any(|word| *word == "fixed-address")
        || lower.windows(2).skip(1).any(|pair| {
            matches!(pair, ["hardware", "ethernet"] | ["option", "host-name"] | [_, "booting"])
        });
    let was_set = match lower[..] {
        ["deny" | "ignore" | "allow", "booting"] => {
            block.may_not_boot = lower[0] != "allow";
            false
        }
        ["hardware", ..] if block.host.is_none() => bail!("this stands outside any `host` block"),
        _ if block.host.is_none() => false,
        _ if swallows_another => return Err(missing_semicolon()),
        ["hardware", "ethernet" | "infiniband", _] => block.mac.replace(words[2]).is_some(),
        ["hardware", ..] => bail!("write this as `hardware ethernet MAC;`"),
        ["fixed-address", _, ..] => block.addresses.replace(words[1..].join(",")).is_some(),
        ["option", "host-name", _] => block.host_name.replace(words[2]).is_some(),
        ["option", "host-name", _, ..] if lower[2] != "=" => return Err(missing_semicolon()),
        _ => false,
    };
    ensure!(!was_set, "this host has that statement twice; keep one");
    Ok(())
}

fn as_entry(block: &Block<'_>, inventory: &mut Inventory) -> Option<Entry> {
    let host = block.host?;
    if block.may_not_boot {
        inventory.note(REFUSED, block.line, host);
        return None;
    }
    let mut addresses = block.addresses.as_deref().unwrap_or("");
    if addresses.starts_with(char::is_alphabetic) && !addresses.contains(',') {
        inventory.note(NAMED_ADDRESS, block.line, host);
        addresses = "";
    }
    let name = block.host_name.unwrap_or(host);
    let values =
        [(Key::Name, name), (Key::Mac, block.mac.unwrap_or("")), (Key::Address, addresses)];
    let entry = Entry::new(block.line, values);
    // A machine with several NICs has a block for each, all with the same host name.
    Some(if block.host_name.is_some() { entry.of_machine(name, host) } else { entry })
}
