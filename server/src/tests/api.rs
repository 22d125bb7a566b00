//! The operator's routes, under `/api/v1`.

use rigboot_api::paths::{self, fill};
use serde_json::{Value, json};

use super::head::{TestHead, mac};
use crate::model::boot::Shutdown;
use crate::state::links::LinkCommand;

async fn new_token(head: &TestHead, name: &str, admin: bool) -> Option<String> {
    let issued = head.api.post(paths::TOKENS, json!({"name": name, "admin": admin})).await.json();
    issued["token"].as_str().map(String::from)
}

fn each<'a>(list: &'a Value, field: &str) -> Vec<&'a Value> {
    list.as_array().unwrap().iter().map(|item| &item[field]).collect()
}

#[tokio::test]
async fn the_openapi_document_is_the_committed_one() {
    let mut document = TestHead::start("").await.api.get(paths::OPENAPI).await.json();
    document["info"]["version"].take();
    let committed = include_str!("../../../tests/data/interfaces/openapi.json");
    assert!(document == serde_json::from_str::<Value>(committed).unwrap(), "{document:#}");
}

#[tokio::test]
async fn every_route_needs_a_token_over_tcp_and_every_change_needs_an_admin() {
    let head = TestHead::start("").await;
    let anonymous = head.remote_api(None);
    let reader = head.remote_api(new_token(&head, "reader", false).await);
    let document = head.api.get(paths::OPENAPI).await.json();
    let routes = document["paths"].as_object().unwrap();
    assert!(routes.contains_key(paths::NODE_REBOOT));
    for (path, methods) in routes {
        let path = fill(path, &[&1, &1]);
        for method in methods.as_object().unwrap().keys().map(|method| method.to_uppercase()) {
            anonymous.send(&method, &path, "{}".into()).await.assert_refused(401, "token");
            if method == "POST" || path.ends_with("/ssh") || path == paths::AUDIT {
                reader.send(&method, &path, "{}".into()).await.assert_refused(403, "token");
            }
        }
    }
    assert_eq!(reader.get(paths::STATUS).await.json()["admin"], false);
}

#[tokio::test]
async fn a_token_cannot_make_tokens_and_stops_working_when_it_is_revoked() {
    let head = TestHead::start("").await;
    let admin = head.remote_api(new_token(&head, "me", true).await);
    admin
        .post(paths::TOKENS, json!({"name": "more"}))
        .await
        .assert_refused(403, "on the head alone");
    assert_eq!(admin.get(paths::STATUS).await.json()["admin"], true);
    head.api.post(&fill(paths::TOKEN_REVOKE, &[&"me"]), Value::Null).await.json();
    admin.get(paths::STATUS).await.assert_refused(401, "token");
}

#[tokio::test]
async fn a_secrets_value_shows_neither_in_its_list_nor_in_the_audit_log() {
    let head = TestHead::start("").await;
    head.api.send("POST", &fill(paths::SECRET, &[&"all", &"key"]), "hunter2".into()).await.json();
    let list = head.api.get(paths::SECRETS).await;
    let audit = head.api.get(paths::AUDIT).await;
    assert_eq!(each(&list.json(), "name"), ["key"]);
    assert_eq!(each(&audit.json()["items"], "request"), ["POST /api/v1/secrets/all/key"]);
    assert!(!list.text.contains("hunter2") && !audit.text.contains("hunter2"));
}

#[tokio::test]
async fn bad_requests_are_refused_in_json_with_their_cause() {
    let head = TestHead::start("").await;
    for (path, status, cause) in [
        ("/api/v1/nodes/nobody", 404, "node nobody"),
        ("/api/v1/nodes?state=asleep", 400, "no such state"),
        ("/api/v1/nodes?group=none", 400, "no [[group]] named none"),
        ("/api/v1/nodes?colour=red", 400, "colour"),
        ("/api/v1/rollouts/7", 404, "rollout 7"),
        ("/api/v1/nothing", 404, "such route"),
    ] {
        head.api.get(path).await.assert_refused(status, cause);
    }
}

#[tokio::test]
async fn the_node_list_is_filtered_and_paged_and_agrees_with_the_metrics() {
    let head = TestHead::start("[[node]]\nmac = '02:00:00:00:00:09'\nname = 'spare'").await;
    let _running = [head.boot(1, true).await, head.boot(2, false).await, head.boot(3, true).await];
    let list = async |query: &str| head.api.get(&format!("{}?{query}", paths::NODES)).await.json();
    assert_eq!(each(&list("").await["items"], "state"), ["up", "failed", "up", "unseen"]);
    assert_eq!(each(&list("search=wrong").await["items"], "name"), ["rig-020000000002"]);

    let first = list("state=up&limit=1").await;
    let second = list(&format!("state=up&limit=1&after={}", first["next"].as_str().unwrap())).await;
    assert_eq!(each(&first["items"], "name"), ["rig-020000000001"]);
    assert_eq!(each(&second["items"], "name"), ["rig-020000000003"]);
    assert!(second["next"].is_null());

    let metrics = head.api.get(paths::METRICS).await.text;
    assert!(metrics.contains("rigboot_nodes{group=\"default\",state=\"up\"} 2\n"), "{metrics}");
}

#[tokio::test]
async fn a_promotion_makes_running_nodes_stale_and_a_rollback_undoes_that() {
    let head = TestHead::start("").await;
    let _running = head.boot(1, true).await;
    let release = head.create_release("second").await;
    let stale = async || head.api.get(paths::NODES).await.json()["items"][0]["stale"].clone();
    assert_eq!(stale().await, Value::Null);
    let promote = fill(paths::GROUP_PROMOTE, &[&"default"]);
    head.api.post(&promote, json!({"release": release})).await.json();
    assert_eq!(stale().await, "reboot");
    let roll_back = fill(paths::GROUP_ROLLBACK, &[&"default"]);
    assert_eq!(head.api.post(&roll_back, Value::Null).await.json()["number"], 1);
    assert_eq!(stale().await, Value::Null);
    head.api.post(&roll_back, Value::Null).await.assert_refused(409, "no release to go back to");
}

#[tokio::test]
async fn a_reboot_reaches_a_connected_node_and_is_refused_for_one_that_is_gone() {
    let head = TestHead::start("").await;
    let mut node = head.boot(1, true).await;
    drop(head.boot(2, true).await);
    let reboot = |node| fill(paths::NODE_REBOOT, &[&mac(node)]);
    head.api.post(&reboot(1), Value::Null).await.json();
    assert!(matches!(node.commands.try_recv(), Ok(LinkCommand::ShutDown(Shutdown::Reboot))));
    assert_eq!(head.show(1).await["state"], "rebooting");
    head.api.post(&reboot(2), Value::Null).await.assert_refused(409, "not connected");
}

#[tokio::test]
async fn a_new_mainboard_takes_over_the_host_key_and_the_old_one_is_forgotten() {
    let head = TestHead::start("").await;
    drop(head.boot(1, true).await);
    let host_key = head.show(1).await["ssh_host_key"].clone();
    let hand_over = fill(paths::NODE_HAND_OVER, &[&mac(1)]);
    head.api.post(&hand_over, json!({"successor": mac(2)})).await.json();
    let _running = head.boot(2, true).await;
    assert!(host_key.is_string());
    assert_eq!(head.show(2).await["ssh_host_key"], host_key);
    assert_eq!(
        each(&head.api.get(paths::NODES).await.json()["items"], "name"),
        ["rig-020000000002"]
    );
}
