//! Lets the nodes' traffic through iptables, whose `FORWARD` policy Docker sets to `DROP`.
//!
//! A packet must pass every table, so our own cannot overrule that policy. Our chain comes last in
//! `FORWARD`, so any rule of the operator's still wins.

use std::fs;

use anyhow::{Context, Result};

use super::{GatewaySettings, run};

const CHAIN: &str = "RIGBOOT-GATEWAY";
const LEGACY_TABLES: &str = "/proc/net/ip_tables_names";

/// If no network has a gateway, this removes the chain.
pub async fn admit(settings: &GatewaySettings) -> Result<()> {
    // The host may use either kind of iptables. Asking for one that it does not use would load it.
    let has_nft = run("nft", &["list", "tables", "ip"], "").await?.contains("table ip filter\n");
    let legacy = fs::read_to_string(LEGACY_TABLES).unwrap_or_default();
    let has_legacy = legacy.lines().any(|table| table == "filter");
    for (program, is_in_use) in [("iptables-nft", has_nft), ("iptables-legacy", has_legacy)] {
        // A table that someone wrote with nft may be one that iptables cannot read.
        if is_in_use && let Some(present) = listing(program).await? {
            let changes = changes(&present, settings);
            if !changes.is_empty() {
                let input = format!("*filter\n{changes}COMMIT\n");
                run(&format!("{program}-restore"), &["--wait", "--noflush"], &input).await?;
            }
        }
    }
    Ok(())
}

async fn listing(program: &str) -> Result<Option<String>> {
    run(program, &["--version"], "").await.context("install iptables")?;
    Ok(run(program, &["--wait", "--list-rules"], "").await.ok())
}

/// Returns the lines for `iptables-restore` that lead from the `present` rules to the wanted ones.
fn changes(present: &str, settings: &GatewaySettings) -> String {
    let has = |wanted: &str| present.lines().any(|line| line == wanted);
    let jump = format!("FORWARD -j {CHAIN}");
    let unhook = if has(&format!("-A {jump}")) { format!("-D {jump}\n") } else { String::new() };
    if !settings.is_on() || !has("-P FORWARD DROP") {
        let removal = format!("{unhook}-F {CHAIN}\n-X {CHAIN}\n");
        return if has(&format!("-N {CHAIN}")) { removal } else { String::new() };
    }
    let rules = rules(settings);
    let own =
        present.split_inclusive('\n').filter(|line| line.starts_with(&format!("-A {CHAIN} ")));
    let last = present.lines().rfind(|line| line.starts_with("-A FORWARD "));
    if String::from_iter(own) == rules && last == Some(&format!("-A {jump}")) {
        return String::new();
    }
    format!(":{CHAIN} - [0:0]\n{rules}{unhook}-A {jump}\n")
}

/// The rules are spelt as iptables lists them. They let nothing in from outside, even if our table
/// is gone.
fn rules(settings: &GatewaySettings) -> String {
    let mut conditions = Vec::new();
    for served in settings.served().map(|network| network.subnet.trunc()) {
        conditions.push(format!("-s {served}"));
        conditions.push(format!("-d {served} -m conntrack --ctstate RELATED,ESTABLISHED"));
        let others = settings.networks.iter().filter(|network| !network.gateway);
        conditions.extend(others.map(|other| format!("-s {} -d {served}", other.subnet.trunc())));
    }
    conditions.iter().map(|condition| format!("-A {CHAIN} {condition} -j ACCEPT\n")).collect()
}
