//! A group keeps what is stored for it, through a rename and through an edit by hand.

use rigboot_api::paths;
use rigboot_formats::Name;
use rigboot_formats::release::SignedRelease;
use serde_json::{Value, json};

use super::head::{Answer, TestHead, mac};
use crate::booter::samples;
use crate::clock::Now;
use crate::control::task::Task;
use crate::model::secret::Audience;
use crate::store;

fn settings(group: &str) -> String {
    format!("[[group]]\nname = '{group}'\n[[node]]\nmac = '{}'\ngroup = '{group}'", mac(1))
}

fn name(text: &str) -> Name {
    text.parse().unwrap()
}

/// The group `lab` has the secret `key`, and boots release 2, whose plugin is for that group alone.
async fn start() -> TestHead {
    let head = TestHead::start(&settings("lab")).await;
    let contents = samples::release(2, Some(&["lab"])).contents;
    let signed = SignedRelease::sign(&contents, &head.parts.keys.signing).unwrap();
    let pointer = Some(crate::model::release::ReleasePointer { current: 2, previous: None });
    head.parts.store.submit(move |database| {
        store::releases::insert(database, &signed, "", 0)?;
        store::releases::point(database, &name("lab"), pointer)
    });
    head.parts.secrets.set(Audience::Group(name("lab")), name("key"), b"x".into()).await.unwrap();
    let head = head.restart().await;
    head.parts.config.keep_as_last_good();
    head
}

/// Lets the head notice the files, and returns its status.
async fn settle(head: &TestHead) -> Value {
    let mut task = head.parts.config_reload();
    for _ in 0..2 {
        task.tick(Now::read()).await.unwrap();
    }
    head.api.get(paths::STATUS).await.json()
}

async fn rename(head: &TestHead, old: &str, new: &str) -> Answer {
    head.api.post(&paths::fill(paths::GROUP_RENAME, &[&old]), json!({"to": new})).await
}

async fn assert_has_everything(head: &TestHead, group: &str) {
    let shown = head.show(1).await.to_string();
    for wanted in [&format!("release 2: current for group {group}"), "plugin slurm", "secret key"] {
        assert!(shown.contains(wanted), "{wanted} in {shown}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rename_by_hand_changes_no_node_until_the_head_is_told() {
    let head = start().await;
    let node = head.boot(1, true).await;
    rename(&head, "lab", "den").await.assert_refused(409, "in rigboot.toml first");

    head.write_settings(&settings("den"));
    let fault = settle(&head).await["config_fault"].to_string();
    for wanted in ["a release of its own", "the plugin slurm", "the secret key", "rename lab NEW"] {
        assert!(fault.contains(wanted), "{fault}");
    }
    assert_has_everything(&head, "lab").await;
    let head = head.restart().await;
    assert!(settle(&head).await["config_fault"].is_string());
    assert_has_everything(&head, "lab").await;

    let _link = head.parts.links.open(node.boot.mac, node.boot.number);
    assert_eq!(rename(&head, "lab", "den").await.json()["had_state"], true);
    assert_has_everything(&head, "den").await;
    assert_eq!(head.show(1).await["stale"], "apply");
    let head = head.restart().await;
    let status = settle(&head).await;
    assert_eq!((&status["config_fault"], &status["faults"]), (&Value::Null, &json!([])));
    assert_has_everything(&head, "den").await;
    let release = head.parts.releases.catalog().get(2).unwrap().clone();
    let verified = release.signed.verify(&head.parts.keys.public_key(), release.id).unwrap();
    assert_eq!(verified.plugins[0].groups, [name("den")]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_removed_group_goes_once_nothing_is_stored_for_it() {
    let head = start().await;
    head.write_settings("");
    assert!(settle(&head).await["config_fault"].is_string());
    head.parts.releases.roll_back(name("lab")).await.unwrap();
    head.parts.secrets.remove(Audience::Group(name("lab")), name("key")).await.unwrap();
    assert!(settle(&head).await["config_fault"].is_null());
    assert!(!head.parts.config.get().nodes.has_group(&name("lab")));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_head_with_no_sounder_configuration_starts_and_reports_the_fault() {
    let head = start().await;
    head.write_settings("");
    std::fs::remove_file(head.parts.data.last_good_config()).unwrap();
    let head = head.restart().await;
    head.write_settings("[[group]]\nname = 'other'");
    let status = settle(&head).await;
    assert!(status["config_fault"].is_null(), "an old fault must not block an edit: {status}");
    assert!(status["faults"][0].as_str().unwrap().contains("no group named lab"));

    head.parts.secrets.set(Audience::Group(name("other")), name("key"), b"y".into()).await.unwrap();
    rename(&head, "lab", "other").await.assert_refused(409, "each have a secret key");
}
