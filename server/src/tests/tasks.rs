//! The background tasks that reload the configuration, refresh the status and post to the webhook.

use std::future::ready;
use std::sync::Arc;

use axum::Router;
use axum::http::StatusCode;
use axum::http::header::LOCATION;
use axum::routing::{any, post};
use rigboot_api::{EventKind, paths};
use serde_json::Value;
use tokio::net::TcpListener;
use tokio::sync::mpsc;

use super::head::{TestHead, mac, seconds_from_now};
use crate::clock::Now;
use crate::control::task::Task;
use crate::control::upkeep::StatusRefresh;

/// Refreshes the status, and returns every change of state in the event log.
async fn announced_states(head: &TestHead, seconds_later: u64) -> Vec<String> {
    StatusRefresh(head.parts.status.clone()).tick(seconds_from_now(seconds_later)).await.unwrap();
    let events = head.parts.events.after(0, 1000).await.unwrap().into_iter();
    events.filter(|event| event.kind == EventKind::State).map(|event| event.what).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_change_applies_once_it_has_held_still_and_a_faulty_one_keeps_the_last_good() {
    let head = TestHead::start("").await;
    let mut task = head.parts.config_reload();
    let mut name_after_tick = async || {
        task.tick(Now::read()).await.unwrap();
        head.parts.config.name_of(mac(1)).to_string()
    };
    let entry = |name| format!("[[node]]\nmac = '{}'\nname = '{name}'", mac(1));
    head.write_settings(&entry("half"));
    assert_eq!(name_after_tick().await, "rig-020000000001");
    head.write_settings(&entry("whole"));
    assert_eq!(name_after_tick().await, "rig-020000000001");
    assert_eq!(name_after_tick().await, "whole");

    head.write_settings(&entry("no name"));
    name_after_tick().await;
    assert_eq!(name_after_tick().await, "whole");
    let status = head.api.get(paths::STATUS).await.json();
    assert!(status["config_fault"].as_str().unwrap().contains("rigboot.toml:6"), "{status}");
}

#[tokio::test]
async fn time_alone_stalls_a_silent_boot_and_each_state_is_announced_once() {
    let head = TestHead::start("").await;
    head.ask_for_script(1).await;
    assert_eq!(announced_states(&head, 0).await, ["booting"]);
    assert_eq!(announced_states(&head, 120).await, ["booting", "stalled"]);
    assert_eq!(announced_states(&head, 999).await, ["booting", "stalled"]);
}

#[tokio::test]
async fn a_restarted_head_gives_nodes_the_time_to_reconnect_before_it_announces_them_as_offline() {
    let head = TestHead::start("").await;
    let _running = head.boot(1, true).await;
    assert_eq!(announced_states(&head, 0).await, ["up"]);
    let head = head.restart().await;
    assert_eq!(announced_states(&head, 0).await, ["up"]);
    assert_eq!(announced_states(&head, 80).await, ["up", "offline"]);
}

#[tokio::test]
async fn a_failure_is_posted_again_until_the_webhook_accepts_it_and_errors_hide_the_url() {
    let (bodies, mut received) = mpsc::unbounded_channel();
    let statuses = [StatusCode::SERVICE_UNAVAILABLE, StatusCode::FOUND, StatusCode::NO_CONTENT];
    let statuses = Arc::new(parking_lot::Mutex::new(statuses.into_iter()));
    let answer = move |body: String| {
        bodies.send(serde_json::from_str::<Value>(&body).unwrap()).unwrap();
        ready((statuses.lock().next().unwrap(), [(LOCATION, "/elsewhere")]))
    };
    let routes =
        Router::new().route("/hunter2", post(answer)).route("/elsewhere", any(async || ()));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/hunter2", listener.local_addr().unwrap());
    let server = tokio::spawn(axum::serve(listener, routes).into_future());

    let head = TestHead::start(&format!("[health]\nwebhook = '{url}'")).await;
    let mut webhook = head.parts.webhook();
    let _running = [head.boot(1, true).await, head.boot(2, false).await];
    announced_states(&head, 0).await;
    for accepted in [false, false, true] {
        assert_eq!(webhook.tick(Now::read()).await.is_ok(), accepted);
        assert_eq!(received.try_recv().unwrap()["text"], "rig-020000000002: failed");
    }
    webhook.tick(Now::read()).await.unwrap();
    assert!(received.is_empty(), "an accepted failure is not posted again");

    server.abort();
    server.await.unwrap_err();
    let _running = head.boot(3, false).await;
    announced_states(&head, 0).await;
    let error = format!("{:#}", webhook.tick(Now::read()).await.unwrap_err());
    assert!(error.contains("error sending request") && !error.contains("hunter2"), "{error}");
}
