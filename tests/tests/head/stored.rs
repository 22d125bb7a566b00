//! A data directory as the first release wrote it. Every later release must open all of it, so the
//! sample is never rewritten. A new format adds a sample beside it.

use rigboot_formats::command::output_of;
use rigboot_formats::release::SignedRelease;
use rigboot_formats::wire::{self, Inventory};
use rigboot_tests::node::SimulatedNode;
use rigboot_tests::{Data, Site, assert_contains, test_data};

/// The table `reserve` is left out: it exists for a moment while the head sets disk space aside.
fn schema(data: &Data) -> Vec<String> {
    let database = rusqlite::Connection::open(data.layout().database()).unwrap();
    let query =
        "SELECT sql FROM sqlite_schema WHERE sql NOTNULL AND name != 'reserve' ORDER BY name";
    let mut query = database.prepare(query).unwrap();
    query.query_map([], |row| row.get(0)).unwrap().map(Result::unwrap).collect()
}

/// Starts a head on a copy of the sample.
fn start(name: &str) -> Site {
    let mut site = Site::new(Data::empty(name), "");
    site.data.shell(&format!("cp -r {:?}/. .", test_data("stored-1")));
    site.start_head();
    site
}

fn expected(name: &str) -> String {
    std::fs::read_to_string(test_data(&format!("stored-1/expected/{name}"))).unwrap().trim().into()
}

#[test]
fn the_first_formats_releases_are_listed_and_new_ones_are_made_from_its_artifacts() {
    let site = start("stored-releases");
    let data = &site.data;
    let releases = data.json(&["release", "list"]);
    assert_eq!(
        [&releases[0]["current_for"][0], &releases[1]["current_for"][0]],
        ["default", "rack1"]
    );
    assert_eq!(releases[1]["id"], expected("release"));
    assert_eq!(data.json(&["release", "status"])["release"], 2);
    // This reads the manifests and the plugins' archives, and signs with the stored key.
    assert_eq!(data.json(&["release", "create", "--plugin", "greeting"])["number"], 3);
    assert_eq!(
        data.json(&["release", "create", "--like", "rack1"])["plugins"],
        releases[1]["plugins"]
    );
}

#[test]
fn the_first_formats_node_keeps_its_key_proofs_and_logs() {
    let site = start("stored-node");
    let node = site.data.json(&["node", "show", "rig001"]);
    assert_eq!(node["ssh_host_key"], expected("host-key"));
    assert_eq!(node["stage"], "proved");
    assert_contains(&node["proofs"].to_string(), "pass");
    assert_contains(&site.data.rigboot(&["node", "logs", "rig001"]), "proved");
}

#[test]
fn the_first_formats_audit_log_is_read_and_its_token_is_accepted() {
    let site = start("stored-token");
    assert_contains(&site.data.rigboot(&["audit"]), "/api/v1/secrets");
    let mut curl = site.network.command("curl");
    curl.args(["-sSf", "--noproxy", "*", "http://127.0.0.1:8473/api/v1/nodes", "-H"]);
    curl.arg(format!("Authorization: Bearer {}", expected("token")));
    assert_contains(&output_of(&mut curl).unwrap(), "rig001");
}

#[test]
fn the_first_formats_node_boots_with_its_address_release_and_secret() {
    let site = start("stored-boot");
    let before = site.data.json(&["node", "show", "rig001"]);
    let node = SimulatedNode::join(&site, 1, &[]);
    assert_eq!(before["address"], node.address.to_string());
    let boot = node.begin_boot();
    let signed: SignedRelease =
        serde_json::from_str(&node.curl(&[], &wire::release_path(boot.release))).unwrap();
    let release = signed.verify(&boot.signing_key, boot.release).unwrap();
    let plugin =
        release.plugins.iter().find(|entry| entry.plugin.info.name.as_str() == "greeting").unwrap();
    let archive = site.data.path("fetched.tar.zst").display().to_string();
    node.curl(&["--fail", "--output", &archive], &wire::blob_path(plugin.plugin.archive.hash));
    assert_eq!(site.data.shell("tar -xOf fetched.tar.zst etc/greeting"), "hello\n");
    assert_eq!(node.identity(Inventory::default()), "rig001 rack1 pool-key=kept");
}

#[test]
fn the_first_formats_backup_is_restored() {
    let restored = Data::empty("stored-restored");
    restored.rigboot(&["restore", &test_data("stored-1/expected/backup.tar.zst")]);
    let sample = test_data("stored-1");
    restored.shell(&format!(
        "diff -r artifacts {sample:?}/artifacts; diff -r state/keys {sample:?}/state/keys"
    ));
}

#[test]
fn the_first_formats_database_is_migrated_to_the_schema_of_a_new_one() {
    let stored = start("stored-schema");
    let mut fresh = Site::new(Data::empty("stored-fresh"), "allow_other_dhcp = true");
    fresh.start_head();
    assert_eq!(schema(&stored.data), schema(&fresh.data), "a changed schema takes a new migration");
}

#[test]
fn a_job_that_the_first_format_paused_goes_on() {
    let data = Data::empty("stored-job");
    data.shell(&format!("tar -xf {:?}", test_data("stored-1/expected/paused-job.tar.zst")));
    let mut submit = data.command(&["job", "submit", "--local", "job.toml"]);
    assert_contains(&output_of(submit.current_dir(&data.0)).unwrap(), "2 of 2");
    // Each result is the time at which it was made.
    let made = |subtask| data.shell(&format!("cat clock-results/subtasks/{subtask}/time.txt"));
    assert_eq!(made(0), data.shell("cat first.txt"));
    assert_ne!(made(1), made(0));
}
