//! `rigboot import nodes`.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail, ensure};
use rigboot_formats::Mac;
use rigboot_formats::text::read_limited;
use rigboot_importer::inventory::{ColumnChoice, Inventory, Key, Node, Options};
use rigboot_server::config::{ConfigSource, NodeList, Overrides};
use serde_json::{Value, json};

use crate::context::Context;
use crate::output;

/// A note names this many of its cases, or all of them in a dry run.
const SHOWN_CASES: usize = 5;

#[derive(clap::Args)]
pub struct Arguments {
    /// A CSV file or an .xlsx workbook; an export of NetBox, Warewulf, xCAT, Omnia or Tinkerbell;
    /// /etc/ethers; or the settings of dnsmasq or ISC's DHCP server
    #[arg(value_name = "FILE")]
    file: PathBuf,
    /// Let the file's values replace those that rigboot.toml has
    #[arg(long)]
    overwrite: bool,
    /// Check the file and list its nodes, but write nothing
    #[arg(long)]
    dry_run: bool,
    /// Take mac, name, address, group, switch or outlet from the column with this heading or
    /// number; with nothing after the `=`, do not import that key
    #[arg(long = "column", value_name = "KEY=COLUMN")]
    columns: Vec<ColumnChoice>,
    /// The workbook's sheet to read [default: the only one that has MACs]
    #[arg(long, value_name = "NAME")]
    sheet: Option<String>,
}

pub fn run(context: &Context, arguments: Arguments) -> Result<()> {
    let Arguments { file, overwrite, dry_run, columns, sheet } = arguments;
    // The file may be a pipe, and other edits must not wait for it.
    let bytes = read_limited(&file)?;
    let source = ConfigSource::new(&context.data, Overrides::default());
    let lock = (!dry_run).then(|| source.lock()).transpose()?;
    let mut list = NodeList::open(&source)?;
    let options = Options { columns, sheet, subnets: list.subnets()?, listed: list.names() };
    let mut inventory = Inventory::parse(&file, &bytes, &options)?;
    eprintln!("{}", explain(&file, &inventory, if dry_run { usize::MAX } else { SHOWN_CASES }));

    let nodes = std::mem::take(&mut inventory.nodes);
    let changes = merge(&nodes, &mut list, overwrite, &mut inventory)?;
    inventory.faults.sort();
    for (line, fault) in &inventory.faults {
        eprintln!("{}:{line}: {fault}", file.display());
    }
    if inventory.unlisted_faults > 0 {
        eprintln!("and {} more errors", inventory.unlisted_faults);
    }
    ensure!(inventory.faults.is_empty(), "nothing is imported; mend the rows above");
    ensure!(!nodes.is_empty(), "{} lists no node with a MAC", file.display());

    let changed = changes.iter().filter(|is_changed| **is_changed).count();
    let unchanged = nodes.len() - changed;
    match lock {
        _ if changed == 0 => {}
        Some(lock) => list.save(&lock)?,
        None => list.check()?,
    }
    let mut report = json!({"changed": changed, "unchanged": unchanged});
    if dry_run && context.json {
        report["nodes"] = nodes.iter().zip(&changes).map(as_json).collect();
    }
    context.report(&report, |_| {
        if dry_run {
            let counts = format!("{changed} nodes would be added or changed, and {unchanged} are");
            format!(
                "{}\n{counts} listed so already; nothing is written",
                as_table(&nodes, &changes)
            )
        } else {
            format!("{changed} nodes added or changed, and {unchanged} listed so already")
        }
    })
}

/// Returns for each node whether it changes the list. Whatever the list refuses becomes a fault.
fn merge(
    nodes: &[Node],
    list: &mut NodeList<'_>,
    overwrite: bool,
    inventory: &mut Inventory,
) -> Result<Vec<bool>> {
    let mut merged = HashMap::<Mac, &Node>::new();
    let mut order = Vec::new();
    let mut changes = Vec::new();
    for node in nodes {
        let outcome = list.node_with(&node.macs).and_then(|mac| {
            let first = *merged.entry(mac).or_insert(node);
            if first.values != node.values {
                bail!(
                    "rigboot.toml has this and line {} as NICs of one node; keep one",
                    first.line
                );
            }
            order.push(mac);
            list.merge(&node.macs, &node.values, overwrite)
        });
        changes
            .push(outcome.inspect_err(|error| inventory.fault(node.line, error)).unwrap_or(false));
    }
    for (mac, error) in list.faults(&order)? {
        let node = (merged.get(&mac))
            .with_context(|| format!("mend the entry of {mac} in rigboot.toml first: {error}"))?;
        inventory.fault(node.line, error);
    }
    Ok(changes)
}

/// Says which column was taken for what, and what was left out or changed.
fn explain(file: &Path, inventory: &Inventory, shown_cases: usize) -> String {
    let sources =
        inventory.sources.iter().map(|(key, own)| [key.to_string(), format!("from {own}")]);
    let mut lines = vec![format!("reading {} as {}", file.display(), inventory.format)];
    lines.extend(Some(output::columns("  ", sources)).filter(|table| !table.is_empty()));
    if !inventory.ignored_columns.is_empty() {
        lines.push(format!("these columns are left out: {}", inventory.ignored_columns.join(", ")));
    }
    for (note, cases) in &inventory.notes {
        lines.push(format!("{note}:"));
        let shown = cases.iter().take(shown_cases);
        lines.extend(shown.map(|(line, subject)| format!("  line {line}: {subject}")));
        if cases.len() > shown_cases {
            lines.push(format!("  and {} more, which --dry-run lists", cases.len() - shown_cases));
        }
    }
    lines.join("\n")
}

fn as_json((node, is_changed): (&Node, &bool)) -> Value {
    let values = node.values.iter().map(|(key, text)| (*key, json!(text)));
    Value::from_iter(
        [("mac", json!(node.macs)), ("changed", json!(is_changed))].into_iter().chain(values),
    )
}

fn as_table(nodes: &[Node], changes: &[bool]) -> String {
    let rows = nodes.iter().zip(changes).map(|(node, is_changed)| {
        let [name, address, group, switch, outlet] =
            [Key::Name, Key::Address, Key::Group, Key::Switch, Key::Outlet]
                .map(|key| output::or_dash(node.get(key)));
        let change = if *is_changed { "yes" } else { "no" };
        [name, output::list(&node.macs), address, group, switch, outlet, change.into()]
    });
    output::table(["NAME", "MAC", "ADDRESS", "GROUP", "SWITCH", "OUTLET", "CHANGES"], rows)
}
