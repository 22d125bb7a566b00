//! The gateway's own table in nftables.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use serde_json::Value;

use super::{GatewaySettings, RoutedNetwork, run};

const TABLE: &str = "rigboot-gateway";

/// Returns the script that replaces the table in one step. The table stores the `opened`
/// interfaces, so a service that was killed finds them again.
pub fn script(
    settings: &GatewaySettings,
    opened: &BTreeSet<String>,
    container_bridges: &BTreeSet<String>,
) -> Result<String> {
    let subnet = |network: &RoutedNetwork| network.subnet.trunc().to_string();
    let nodes = Vec::from_iter(settings.networks.iter().map(subnet)).join(", ");
    let served = Vec::from_iter(settings.served().map(subnet)).join(", ");
    let mut from_nodes = String::new();
    for network in &settings.networks {
        let (source, interfaces) = (subnet(network), quoted(&network.interfaces)?.join(", "));
        let verdict = if network.gateway { "goto outbound" } else { "ip daddr @served accept" };
        from_nodes += &format!("iifname {{ {interfaces} }} ip saddr {source} {verdict}\n");
    }
    let opened = quoted(opened)?;
    let same = elements(&Vec::from_iter(opened.iter().map(|name| format!("{name} . {name}"))));
    let (opened, bridges) = (elements(&opened), elements(&quoted(container_bridges)?));
    Ok(format!(
        "table ip {TABLE}
        delete table ip {TABLE}
        table ip {TABLE} {{
            set nodes {{ type ipv4_addr; flags interval; elements = {{ {nodes} }}; }}
            set served {{ type ipv4_addr; flags interval; elements = {{ {served} }}; }}
            set opened {{ type ifname; {opened} }}
            set same {{ type ifname . ifname; {same} }}
            set containers {{ type ifname; {bridges} }}

            chain outbound {{
                ip daddr @nodes accept
                # Such a packet would leave with the node's own address.
                ct state invalid drop
                ip daddr 169.254.0.0/16 drop
                oifname @containers drop
                # The uplink may have a smaller MTU than the nodes.
                tcp flags syn tcp option maxseg size set rt mtu
                accept
            }}
            chain forward {{
                type filter hook forward priority filter; policy accept;
                ct state established,related accept
                # The operator has forwarded this port, or a container has published it.
                ct status dnat accept
                # These are never routed, but pass this chain if the nodes' interface is a bridge.
                ip daddr 224.0.0.0/3 accept
                {from_nodes}
                iifname @containers ip daddr @served accept
                ip saddr @served drop
                ip daddr @served drop
                # With br_netfilter, the frames that a bridge merely switches pass this chain too.
                meta iifkind \"bridge\" iifname . oifname @same accept
                iifname @opened drop
            }}
            chain postrouting {{
                type nat hook postrouting priority srcnat; policy accept;
                ip daddr @nodes return
                ip daddr 224.0.0.0/3 return
                ip saddr @served fib saddr type != local masquerade
            }}
        }}
        "
    ))
}

fn elements(list: &[String]) -> String {
    if list.is_empty() { String::new() } else { format!("elements = {{ {} }};", list.join(", ")) }
}

fn quoted<'a>(interfaces: impl IntoIterator<Item = &'a String>) -> Result<Vec<String>> {
    let quote = |name: &String| {
        let is_plain = |byte: u8| byte.is_ascii_graphic() && !br#""\*"#.contains(&byte);
        ensure!(name.bytes().all(is_plain), "nftables cannot take the interface {name:?}");
        // Packets to an alias such as eth0:1 come in on eth0.
        Ok(format!("\"{}\"", name.split(':').next().unwrap_or(name)))
    };
    interfaces.into_iter().map(quote).collect()
}

pub async fn listing() -> Result<String> {
    run("nft", &["list", "table", "ip", TABLE], "").await
}

pub async fn remove() -> Result<()> {
    if listing().await.is_ok() {
        run("nft", &["delete", "table", "ip", TABLE], "").await?;
    }
    Ok(())
}

/// Returns the objects of one `kind` that `nft list` shows.
async fn objects(kind: &str, what: &[&str]) -> Result<Vec<Value>> {
    let listed = run("nft", &[&["--json", "list"], what].concat(), "").await?;
    let listed: Value = serde_json::from_str(&listed)?;
    let all = listed["nftables"].as_array().into_iter().flatten();
    Ok(all.filter_map(|object| object.get(kind).cloned()).collect())
}

pub async fn opened_earlier() -> Result<BTreeSet<String>> {
    if !objects("table", &["tables", "ip"]).await?.iter().any(|table| table["name"] == TABLE) {
        return Ok(BTreeSet::new());
    }
    let sets = objects("set", &["table", "ip", TABLE]).await?;
    let opened = sets.iter().filter(|set| set["name"] == "opened");
    let names = opened.filter_map(|set| set["elem"].as_array()).flatten();
    Ok(names.filter_map(Value::as_str).map(String::from).collect())
}

/// Names the chains of other firewalls that drop all forwarded packets but those that they list.
/// Nothing in our table can overrule them.
pub async fn dropping_chains() -> Result<Vec<String>> {
    let mut chains = objects("chain", &["chains"]).await?;
    chains.retain(|chain| {
        let is_of_iptables = chain["table"] == "filter" && chain["name"] == "FORWARD";
        let sees_ipv4 = chain["family"] == "inet" || (chain["family"] == "ip" && !is_of_iptables);
        sees_ipv4 && chain["hook"] == "forward" && chain["policy"] == "drop"
    });
    let name = |chain: &Value| format!("chain {} in table {}", chain["name"], chain["table"]);
    Ok(chains.iter().map(name).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interfaces_name_cannot_become_a_rule() {
        let names = quoted(&["eth0.7".into(), "eth1:2".into()]).unwrap();
        assert_eq!(names, ["\"eth0.7\"", "\"eth1\""]);
        for name in ["a\" }", "a\nb", "eth*", "a\\"] {
            assert!(quoted(&[name.into()]).is_err(), "{name}");
        }
    }
}
