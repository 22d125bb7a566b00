//! The nodes' routes, under `/boot/v1` and `/node/v1`.

use rigboot_api::paths::{self, fill};
use rigboot_formats::wire::{self, REGISTER_PATH, REPORT_PATH, SETTINGS_PATH, Stage};
use serde_json::{Value, json};

use super::head::{TestHead, mac, registration, report, script_path};

#[tokio::test]
async fn only_the_holder_of_the_lease_gets_a_nodes_script() {
    let head = TestHead::start("[boot]\nkernel_args = 'quiet'").await;
    let script = head.ask_for_script(1).await;
    let boot = head.latest_boot(1).await;
    assert!(script.contains(&boot.id.to_string()) && script.contains(" quiet "), "{script}");
    head.client_at(2).get(&script_path(1)).await.assert_refused(403, "not leased");
}

#[tokio::test]
async fn an_unknown_machine_waits_in_its_loader_until_it_is_approved() {
    let head = TestHead::start("known_only = true").await;
    assert!(head.ask_for_script(1).await.contains("cannot boot yet"));
    assert_eq!(head.show(1).await["state"], "refused");
    head.api.post(&fill(paths::NODE_APPROVE, &[&mac(1)]), Value::Null).await.json();
    assert!(head.ask_for_script(1).await.contains("kernel --name"));
}

#[tokio::test]
async fn a_node_that_keeps_rebooting_is_held_until_the_operator_reboots_it() {
    let head = TestHead::start("[health]\nboots_per_hour = 2").await;
    for _ in 0..2 {
        head.boot(1, true).await;
    }
    assert!(head.ask_for_script(1).await.contains("cannot boot yet"));
    head.api.post(&fill(paths::NODE_REBOOT, &[&mac(1)]), Value::Null).await.json();
    assert!(head.ask_for_script(1).await.contains("kernel --name"));
}

#[tokio::test]
async fn a_blob_is_served_only_once_a_release_has_it() {
    let head = TestHead::start("").await;
    let path = wire::blob_path(head.build_image("second").hash);
    head.client_at(1).get(&path).await.assert_refused(404, "file");
    head.create_release("second").await;
    assert_eq!(head.client_at(1).get(&path).await.text, "second");
    assert_eq!(head.client_at(1).get("/boot/v1/loaders/snponly.efi").await.text, "first");
}

#[tokio::test]
async fn only_root_on_the_node_itself_can_register_its_boot() {
    let head = TestHead::start("").await;
    head.ask_for_script(1).await;
    let request = registration(&head.latest_boot(1).await);
    let mut user = head.client_at(1);
    user.ends.as_mut().unwrap().remote_port = 40_000;
    user.post(REGISTER_PATH, request.clone()).await.assert_refused(403, "only root");
    head.client_at(2).post(REGISTER_PATH, request.clone()).await.assert_refused(403, "not leased");
    let welcome = head.client_at(1).post(REGISTER_PATH, request).await.json();
    assert_eq!(welcome["name"], "rig-020000000001");
}

#[tokio::test]
async fn a_registered_boot_reports_only_with_its_token_which_the_next_boot_voids() {
    let head = TestHead::start("").await;
    let first = head.boot(1, true).await;
    let early = wire::early_report_path(first.boot.id);
    let failure = || report(Stage::Root, "failed");
    head.client_at(1).post(&early, failure()).await.assert_refused(403, "need its token");
    head.client_at(1).post(REPORT_PATH, failure()).await.assert_refused(401, "token");
    first.client.get(SETTINGS_PATH).await.json();
    drop(first.commands);
    head.boot(1, true).await;
    first.client.get(SETTINGS_PATH).await.assert_refused(401, "token");
}

#[tokio::test]
async fn a_node_cannot_report_itself_as_proved() {
    let head = TestHead::start("").await;
    let node = head.boot(1, false).await;
    let mut claim = report(Stage::Ready, "reached");
    let proved = report(Stage::Proved, "reached")["events"][0].take();
    claim["events"].as_array_mut().unwrap().push(proved);
    node.client.post(REPORT_PATH, claim).await.json();
    assert_eq!(head.show(1).await["stage"], "ready");
}

#[tokio::test]
async fn a_boot_that_is_stuck_on_a_new_release_is_told_to_reboot_and_then_falls_back() {
    let head = TestHead::start("").await;
    head.boot(1, true).await;
    let release = head.create_release("second").await;
    head.parts.releases.promote(Default::default(), release).await.unwrap();
    for (release, superseded) in [(2, true), (1, false)] {
        head.ask_for_script(1).await;
        let boot = head.latest_boot(1).await;
        assert_eq!(boot.release(), Some(release));
        let mut events = report(Stage::Kernel, "reached");
        let failure = report(Stage::Root, "failed")["events"][0].take();
        events["events"].as_array_mut().unwrap().push(failure);
        let reply = head.client_at(1).post(&wire::early_report_path(boot.id), events).await;
        assert_eq!(reply.json()["superseded"], superseded);
    }
}

#[tokio::test]
async fn a_running_node_gets_and_loses_secrets_by_todays_entitlement() {
    let head = TestHead::start("").await;
    let node = head.boot(1, true).await;
    let secrets = async || node.client.get(SETTINGS_PATH).await.json()["secrets"].clone();
    head.api.send("POST", &fill(paths::SECRET, &[&"all", &"key"]), "ab".into()).await.json();
    assert_eq!(secrets().await, json!({}));
    head.api.post(&fill(paths::NODE_APPROVE, &[&mac(1)]), Value::Null).await.json();
    assert_eq!(secrets().await, json!({"key": b"ab"}));
    head.api.post(&fill(paths::SECRET_REMOVE, &[&"all", &"key"]), Value::Null).await.json();
    assert_eq!(secrets().await, json!({}));
}

#[tokio::test]
async fn no_series_is_in_the_metrics_twice_whatever_the_head_holds_of_a_node() {
    let head = TestHead::start("").await;
    let node = head.boot(1, true).await;
    let reading = wire::Reading { device: "cpu".into(), celsius: Some(40.0), watts: None };
    head.parts.links.set_readings(node.boot.mac, (0, [reading.clone(), reading].into()));
    let metrics = head.api.get(paths::METRICS).await.text;
    assert_eq!(metrics.matches(r#"device="cpu"} 40"#).count(), 1, "{metrics}");
}
