//! A data directory as the first release wrote it. It must open whole in every later one, so it is
//! never written anew: a new format adds a directory beside it.

use rigboot_formats::release::SignedRelease;
use rigboot_formats::wire::{self, Inventory};
use rigboot_tests::stand_in::{StandIn, begin_boot};
use rigboot_tests::{Data, Site, assert_contains, test_data};

use crate::inventory::identity;

fn schema(data: &Data) -> Vec<String> {
    let database = rusqlite::Connection::open(data.path("state/rigboot.db")).unwrap();
    let mut query =
        database.prepare("SELECT sql FROM sqlite_schema WHERE sql NOTNULL ORDER BY name").unwrap();
    query.query_map([], |row| row.get(0)).unwrap().map(Result::unwrap).collect()
}

#[test]
fn the_first_format_opens_whole_and_is_of_use() {
    let mut site = Site::new(Data::empty("stored-1"), "");
    site.data.shell(&format!("cp -r {:?}/. .", test_data("stored-1")));
    site.start_head();
    let (data, kept) = (&site.data, |name: &str| site.data.shell(&format!("cat expected/{name}")));

    let releases = data.json(&["release", "list"]);
    assert_eq!(
        [&releases[0]["current_for"][0], &releases[1]["current_for"][0]],
        ["default", "rack1"]
    );
    assert_eq!(releases[1]["id"], kept("release").trim());
    let before = data.json(&["node", "show", "rig001"]);
    assert_eq!(before["ssh_host_key"], kept("host-key").trim());
    assert_eq!(before["stage"], "proved");
    assert_contains(&before["proofs"].to_string(), "pass");
    assert_contains(&data.rigboot(&["node", "logs", "rig001"]), "proved");
    assert_contains(&data.rigboot(&["audit"]), "/api/v1/secrets");
    assert_eq!(data.json(&["release", "status"])["release"], 2);
    let mut curl = site.network.command("curl");
    curl.args(["-sSf", "--noproxy", "*", "http://127.0.0.1:8473/api/v1/nodes", "-H"]);
    curl.arg(format!("Authorization: Bearer {}", kept("token").trim()));
    assert_contains(&rigboot_lab::output_of(&mut curl).unwrap(), "rig001");

    let node = StandIn::join(&site, 1, &[]);
    assert_eq!(before["address"], node.address.to_string());
    let boot = begin_boot(&node);
    let signed: SignedRelease =
        serde_json::from_str(&node.curl(&[], &wire::release_path(boot.release))).unwrap();
    let release = signed.verify(&boot.signing_key, boot.release).unwrap();
    let plugin =
        release.plugins.iter().find(|entry| entry.plugin.info.name.as_str() == "greeting").unwrap();
    let archive = data.path("fetched.tar.zst").display().to_string();
    node.curl(&["--fail", "--output", &archive], &wire::blob_path(plugin.plugin.archive.hash));
    assert_eq!(data.shell("tar -xOf fetched.tar.zst etc/greeting"), "hello\n");
    assert_eq!(identity(&node, Inventory::default()), "rig001 rack1 pool-key=kept");
    // This reads the manifests and the plugins' archives, and signs.
    let again = data.json(&["release", "create", "--plugin", "greeting"]);
    assert_eq!(again["number"], 3);
    assert_eq!(
        data.json(&["release", "create", "--like", "rack1"])["plugins"],
        releases[1]["plugins"]
    );

    let restored = Data::empty("stored-1-restored");
    restored.rigboot(&["restore", &test_data("stored-1/expected/backup.tar.zst")]);
    restored.shell(
        "diff -r artifacts ../stored-1/artifacts; diff -r state/keys ../stored-1/state/keys",
    );

    let mut fresh = Site::new(Data::empty("stored-fresh"), "allow_other_dhcp = true");
    fresh.start_head();
    assert_eq!(schema(data), schema(&fresh.data), "a changed schema takes a new migration");
}

#[test]
fn a_job_that_the_first_format_paused_goes_on() {
    let data = Data::empty("stored-job");
    data.shell(&format!("tar -xf {:?}", test_data("stored-1/expected/paused-job.tar.zst")));
    let mut submit = data.command(&["job", "submit", "--local", "job.toml"]);
    assert_contains(&rigboot_lab::output_of(submit.current_dir(&data.0)).unwrap(), "2 of 2");
    // Each result is the time at which it was made.
    let made = |subtask| data.shell(&format!("cat clock-results/subtasks/{subtask}/time.txt"));
    assert_eq!(made(0), data.shell("cat first.txt"));
    assert_ne!(made(1), made(0));
}
