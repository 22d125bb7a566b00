//! Releases to roll out, and a summary of the fleet to compare.

use serde_json::{Value, json};

use crate::{Data, Site, TIMEOUT, eventually};

/// Returns the number of a release with `pog-miner` and this plugin.
pub fn release_with(data: &Data, plugin: &str, recipe: &str) -> String {
    data.build_plugin(plugin, recipe);
    data.json(&["release", "create", "--plugin", "pog-miner", "--plugin", plugin])["number"]
        .to_string()
}

pub fn marked_release(data: &Data, plugin: &str) -> String {
    release_with(data, plugin, &format!("[[files]]\npath = '/etc/{plugin}'\ntext = ''"))
}

/// Returns each node's release, state, and number of boots.
pub fn fleet(site: &Site) -> Vec<String> {
    let describe = |node: &Value| {
        let boots = 1 + site.node(node["mac"].as_str().unwrap().parse().unwrap())["other_boots"]
            .as_array()
            .unwrap()
            .len();
        format!("{} {} {boots}", node["release"], node["state"].as_str().unwrap())
    };
    site.data.json(&["node", "list"]).as_array().unwrap().iter().map(describe).collect()
}

#[track_caller]
pub fn wait_for_fleet(site: &Site, wanted: &[&str]) {
    let seen = eventually(TIMEOUT / 2, || (fleet(site) == wanted).then_some(()));
    assert!(seen.is_some(), "the fleet is {:?}, and never was {wanted:?}", fleet(site));
}

pub fn current_release(site: &Site) -> Value {
    let releases = site.data.json(&["release", "list"]);
    releases
        .as_array()
        .unwrap()
        .iter()
        .find(|release| release["current_for"] == json!(["default"]))
        .unwrap()["number"]
        .clone()
}

/// Returns the arguments of a rollout with one canary for each GPU model.
pub fn rollout<'a>(release: &'a str, more: &[&'a str]) -> Vec<&'a str> {
    // Rates vary too much on a shared machine to be compared, unless a test asks for that.
    let slower: &[&str] = if more.contains(&"--slower") { &[] } else { &["--slower", "100"] };
    [&["release", "rollout", release, "--canaries", "1"], slower, more].concat()
}
