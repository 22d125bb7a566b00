//! What the head does about keys, a database or artifacts that are missing or damaged.

use std::fs;
use std::os::unix::fs::FileExt;

use rigboot_api::paths::{self, fill};
use rigboot_delivery::files;
use rigboot_delivery::store::Artifacts;
use rigboot_formats::volume::Description;
use rigboot_formats::{Blob, DataDir, peers, wire};
use rigboot_volumes::store::VolumeStore;
use rusqlite::Connection;
use serde_json::{Value, json};

use super::head::TestHead;
use crate::clock::Now;
use crate::control::integrity::{ReleaseCheck, StateCheck, VolumeCheck};
use crate::control::task::Task;
use crate::serve::Parts;
use crate::state::integrity::admit_head;
use crate::state::keys::{Keys, new_signing_key};
use crate::store::Store;

fn write_blob(head: &TestHead, contents: &str, written: &str) {
    let path = Artifacts::in_data_dir(&head.parts.data).blob_path(Blob::of(contents.as_ref()).hash);
    files::replace(path, 0o444, written).unwrap();
}

fn faults(head: &TestHead) -> String {
    head.parts.faults.messages().join("\n")
}

#[track_caller]
fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in {text:?}");
}

fn sql(data: &DataDir, statements: &str) {
    Connection::open(data.database()).unwrap().execute_batch(statements).unwrap();
}

/// Overwrites the first page of a table that the head does not read as it starts.
fn damage_table(data: &DataDir) {
    let database = Connection::open(data.database()).unwrap();
    let query = "SELECT (rootpage - 1) * page_size FROM sqlite_schema, pragma_page_size WHERE name = 'rates'";
    let offset = database.query_one(query, [], |row| row.get(0)).unwrap();
    database.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)").unwrap();
    let file = fs::File::options().write(true).open(data.database()).unwrap();
    file.write_all_at(&[0xff; 100], offset).unwrap();
}

#[tokio::test]
async fn a_first_start_that_was_cut_off_anywhere_starts_again() {
    let directory = tempfile::tempdir().unwrap();
    let data = DataDir::new(&directory);
    admit_head(&data).unwrap();
    files::replace(data.database(), 0o600, "").unwrap();
    admit_head(&data).unwrap();
    sql(&data, "PRAGMA journal_mode = WAL");
    admit_head(&data).unwrap();
    Store::open(&data.database()).unwrap().close().await.unwrap();
    admit_head(&data).unwrap();
    files::replace(data.signing_key(), 0o600, new_signing_key().unwrap()).unwrap();
    admit_head(&data).unwrap();
    Keys::load_or_create(&data).unwrap();
    admit_head(&data).unwrap();
}

#[tokio::test]
async fn a_head_that_has_lost_a_part_of_its_state_is_refused_and_the_part_is_named() {
    type Loss = fn(&DataDir);
    let losses: [(Loss, &str); 12] = [
        (|data| fs::remove_dir_all(data.keys()).unwrap(), "signing.key is missing, and "),
        (|data| fs::remove_file(data.tls_key()).unwrap(), "tls.key is missing; "),
        (|data| fs::write(data.tls_key(), "").unwrap(), "tls.key is damaged"),
        (|data| fs::write(data.signing_key(), [1; 31]).unwrap(), "signing.key is damaged"),
        (|data| fs::write(data.signing_key(), [1; 32]).unwrap(), "not the key that signed"),
        (|data| fs::remove_file(data.database()).unwrap(), "rigboot.db is missing"),
        (|data| fs::write(data.database(), "").unwrap(), "rigboot.db is empty"),
        (|data| fs::write(data.database(), [7; 9000]).unwrap(), "is not a database"),
        (damage_table, "rigboot.db is damaged"),
        (|data| sql(data, "DROP TABLE tokens"), "it lacks the table tokens"),
        (|data| sql(data, "DELETE FROM webhook"), "its tables have been emptied"),
        (
            |data| {
                fs::remove_dir_all(data.keys()).unwrap();
                fs::remove_file(data.database()).unwrap();
                fs::create_dir_all(data.logs().join("02-00-00-00-00-01")).unwrap();
            },
            "`rigboot repair --new-keys --new-database`",
        ),
    ];
    let head = TestHead::start("").await;
    head.parts.store.close().await.unwrap();
    let whole = &head.parts.data;
    for (lose, cause) in losses {
        let directory = tempfile::tempdir().unwrap();
        let data = DataDir::new(&directory);
        for path in [DataDir::database, DataDir::signing_key, DataDir::tls_key] {
            files::replace(path(&data), 0o600, fs::read(path(whole)).unwrap()).unwrap();
        }
        admit_head(&data).unwrap();
        lose(&data);
        assert_has(&format!("{:#}", admit_head(&data).unwrap_err()), cause);
    }
}

#[tokio::test]
async fn a_head_that_has_had_a_release_makes_none_by_itself() {
    let head = TestHead::start("").await;
    sql(&head.parts.data, "DELETE FROM pointers; DELETE FROM releases");
    let head = head.restart().await;
    assert!(head.parts.releases.ensure_first().await.is_err());
    assert!(head.parts.releases.catalog().releases.is_empty());
}

#[tokio::test]
async fn a_site_with_one_release_of_an_earlier_key_starts_and_can_sign_it_again() {
    let head = TestHead::start("").await;
    head.create_release("second").await;
    let forge = "UPDATE releases SET signature = (SELECT signature FROM releases WHERE number = 1)";
    sql(&head.parts.data, forge);
    let head = head.restart().await;
    let promote = async || head.parts.releases.promote(Default::default(), 2).await;
    assert_has(&promote().await.unwrap_err().to_string(), "release 2 is not signed");
    assert_eq!(head.create_release("second").await, 2);
    promote().await.unwrap();
}

#[tokio::test]
async fn a_damaged_file_is_reported_and_not_served_until_it_is_mended() {
    let head = TestHead::start("").await;
    let Parts { releases, keys, faults: reported, .. } = &head.parts;
    let mut check = ReleaseCheck {
        releases: releases.clone(),
        keys: keys.clone(),
        faults: reported.clone(),
        signatures: Default::default(),
    };
    let hash = Blob::of(b"first").hash;
    let node = head.client_at(1);
    assert_eq!(node.get(&wire::blob_path(hash)).await.text, "first");
    write_blob(&head, "first", "worst");
    check.tick(Now::read()).await.unwrap();
    assert_has(&faults(&head), "release 1 cannot boot: in image default, ");
    for path in [wire::blob_path(hash), peers::tree_path(hash), format!("/boot/v1/stage1/{hash}/x")]
    {
        node.get(&path).await.assert_refused(500, "is damaged");
    }
    head.build_image("first");
    assert_eq!(node.get(&wire::blob_path(hash)).await.text, "first");
    check.tick(Now::read()).await.unwrap();
    assert_eq!(faults(&head), "");
}

#[tokio::test]
async fn no_group_is_moved_to_a_release_with_a_damaged_file_even_by_force() {
    let head = TestHead::start("").await;
    let second = head.create_release("second").await;
    let [promote, roll_back] =
        [paths::GROUP_PROMOTE, paths::GROUP_ROLLBACK].map(|path| fill(path, &[&"default"]));
    let request = json!({"release": second, "force": true});
    fs::remove_file(head.parts.data.blobs().join(Blob::of(b"second").hash.to_string())).unwrap();
    for path in [&promote, paths::ROLLOUTS] {
        head.api.post(path, request.clone()).await.assert_refused(409, "is missing");
    }
    write_blob(&head, "second", "second");
    head.api.post(&promote, request.clone()).await.json();
    write_blob(&head, "first", "worst");
    for (path, body) in [(&*roll_back, Value::Null), (paths::ROLLBACKS, json!({}))] {
        head.api.post(path, body).await.assert_refused(409, "release 1 cannot boot");
    }
    damage_table(&head.parts.data);
    head.api.post(&promote, request).await.assert_refused(409, "database is damaged");
}

#[tokio::test]
async fn a_running_head_reports_a_lost_key_at_once_and_a_damaged_database_within_a_day() {
    let head = TestHead::start("").await;
    let Parts { data, keys, faults: reported, .. } = &head.parts;
    let mut check =
        StateCheck { data: data.clone(), keys: keys.clone(), faults: reported.clone(), last: None };
    let mut after_hours = async |hours: u64| {
        let now = Now::read();
        let instant = now.instant + std::time::Duration::from_secs(hours * 3600);
        check.tick(Now { instant, ..now }).await.unwrap();
        faults(&head)
    };
    assert_eq!(after_hours(0).await, "");
    fs::rename(data.tls_key(), data.keys().join("away")).unwrap();
    assert_has(&after_hours(0).await, "tls.key is missing");
    fs::rename(data.keys().join("away"), data.tls_key()).unwrap();
    assert_eq!(after_hours(0).await, "");
    damage_table(data);
    assert_eq!(after_hours(23).await, "");
    assert_has(&after_hours(25).await, "rigboot.db is damaged");
}

#[tokio::test]
async fn a_damaged_volume_is_reported_until_it_is_created_again() {
    let head = TestHead::start("").await;
    let Parts { data, faults: reported, .. } = &head.parts;
    let mut check =
        VolumeCheck { data: data.clone(), faults: reported.clone(), last: Default::default() };
    let store = VolumeStore::in_data_dir(data);
    let publish = || {
        let draft = store.draft().unwrap();
        fs::write(draft.squashfs(), [1; 100_000]).unwrap();
        store.publish(draft, &"model".parse().unwrap(), Description::default(), 0).unwrap().id()
    };
    let id = publish();
    for (path, part) in [(store.squashfs_path(&id), "SquashFS"), (store.index_path(&id), "index")] {
        let mut bytes = fs::read(&path).unwrap();
        bytes[40] ^= 1;
        files::replace(path, 0o444, bytes).unwrap();
        check.tick(Now::read()).await.unwrap();
        assert_has(&faults(&head), &format!("its {part} is damaged"));
        publish();
        check.tick(Now::read()).await.unwrap();
        assert_eq!(faults(&head), "");
    }
}
