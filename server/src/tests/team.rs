//! Which nodes get the users' accounts and homes.

use std::time::Duration;

use rigboot_team::node::TEAM_PATH;
use serde_json::{Value, json};

use super::head::{TestHead, mac, seconds_from_now};
use crate::control::task::Task;
use crate::control::team::TeamSync;

const USER: &str = "[[user]]\nname = 'ml1'\n";

fn with_first_node_listed(users: &str) -> String {
    format!("[[node]]\nmac = '{}'\n{users}", mac(1))
}

/// Returns the last byte of each address that may mount the homes.
async fn clients_after_tick(head: &TestHead, task: &mut TeamSync, seconds_later: u64) -> Vec<u8> {
    task.tick(seconds_from_now(seconds_later)).await.unwrap();
    head.parts.services.nfs_clients().unwrap().iter().map(|client| client.octets()[3]).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn only_a_known_node_gets_the_accounts_and_the_homes() {
    let head = TestHead::start(&with_first_node_listed(USER)).await;
    let task = &mut head.parts.team_sync();
    let (listed, stranger) = (head.boot(1, true).await, head.boot(2, true).await);
    assert_eq!(clients_after_tick(&head, task, 0).await, [1]);
    let settings = listed.client.get(TEAM_PATH).await.json();
    assert_eq!(settings["accounts"]["users"][0]["name"], "ml1");
    assert_eq!(settings["storage"]["homes"], true);
    let settings = stranger.client.get(TEAM_PATH).await.json();
    assert_eq!(settings["accounts"]["users"], json!([]));
    assert_eq!(settings["storage"]["homes"], false);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_homes_outlast_a_restart_of_the_head_and_a_short_outage_but_not_a_new_boot() {
    let head = TestHead::start(&with_first_node_listed(USER)).await;
    let node = head.boot(1, true).await;
    assert_eq!(clients_after_tick(&head, &mut head.parts.team_sync(), 0).await, [1]);
    drop(node);
    let head = head.restart().await;
    let task = &mut head.parts.team_sync();
    assert_eq!(clients_after_tick(&head, task, 0).await, [1]);
    assert_eq!(clients_after_tick(&head, task, 590).await, [1]);
    assert_eq!(clients_after_tick(&head, task, 610).await, [0; 0]);

    // Another machine may have the address by now, so a second restart does not bring it back.
    let head = head.restart().await;
    let task = &mut head.parts.team_sync();
    assert_eq!(clients_after_tick(&head, task, 0).await, [0; 0]);
    let node = head.boot(1, true).await;
    assert_eq!(clients_after_tick(&head, task, 0).await, [1]);
    // A request in the name of a node that still has its link takes nothing from it.
    head.ask_for_script(1).await;
    assert_eq!(clients_after_tick(&head, task, 0).await, [1]);
    // Until a new boot has registered, nothing shows that this is the same machine.
    drop(node);
    head.ask_for_script(1).await;
    assert_eq!(clients_after_tick(&head, task, 0).await, [0; 0]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_removed_users_uid_is_not_reused_after_a_restart() {
    let head = TestHead::start(USER).await;
    let first = head.parts.accounts.get().users[0].uid;
    head.write_settings("[[user]]\nname = 'ml2'");
    let accounts = head.restart().await.parts.accounts.get();
    assert!(accounts.users[0].uid > first);
    assert_eq!(accounts.retired, [first]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_moved_node_keeps_its_shares_until_it_reboots_and_an_old_image_is_pointed_out() {
    let in_group = |group| {
        let share = "[[mount]]\nshare = 'filer:/a'\npath = '/a'\ngroups = ['a']";
        with_first_node_listed(&format!("group = '{group}'\n[[group]]\nname = 'a'\n{share}"))
    };
    let mounts = |settings: Value| settings["storage"]["mounts"].as_array().unwrap().len();
    let head = TestHead::start(&in_group("a")).await;
    let node = head.boot(1, true).await;
    head.write_settings(&in_group("default"));
    head.parts.config.catch_up(Duration::ZERO).await;
    let shown = head.show(1).await;
    assert_eq!([&shown["booted_group"], &shown["group"]], ["a", "default"]);
    assert!(shown["warnings"].to_string().contains("its image is too old"), "{shown}");
    assert_eq!(mounts(node.client.get(TEAM_PATH).await.json()), 1);
    drop(node);
    assert_eq!(mounts(head.boot(1, true).await.client.get(TEAM_PATH).await.json()), 0);
}
