//! The SQLite file. One thread owns it, and commits all waiting jobs with one sync, so a storm of
//! leases costs few syncs.

pub mod access;
pub mod account_ids;
pub mod bindings;
pub mod boots;
pub mod canaries;
pub mod cards;
pub mod changes;
mod columns;
pub mod event_log;
pub mod groups;
pub mod integrity;
pub mod job_history;
pub mod leases;
pub mod nodes;
pub mod power_orders;
pub mod proofs;
pub mod readings;
pub mod releases;
pub mod reserve;
pub mod rollouts;
pub mod secrets;
pub mod strangers;
pub mod tallies;

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};

use anyhow::{Context, Result, anyhow, ensure};
use rusqlite::Connection;
use rusqlite::config::DbConfig;
use tokio::sync::oneshot;

use self::integrity::{Condition, Depth};

/// Migrations are only ever added, never changed.
const MIGRATIONS: &[&str] = &[
    include_str!("migrations/001-first.sql"),
    include_str!("migrations/002-power-orders.sql"),
    include_str!("migrations/003-bindings.sql"),
    include_str!("migrations/004-account-ids.sql"),
    include_str!("migrations/005-job-history.sql"),
    include_str!("migrations/006-cards.sql"),
];
const MAX_WAITING_JOBS: usize = 50_000;
const MAX_JOBS_PER_COMMIT: usize = 1000;

/// A job does its work, and returns a function that answers its caller after the commit.
type StoreJob = Box<dyn FnOnce(&Connection) -> Finish + Send>;
type Finish = Box<dyn FnOnce(Result<(), &str>)>;

enum Order {
    Run(StoreJob),
    Close(oneshot::Sender<Result<()>>),
}

#[derive(Clone)]
pub struct Store {
    path: Arc<PathBuf>,
    jobs: mpsc::SyncSender<Order>,
    backlog: Arc<AtomicUsize>,
}

impl Store {
    pub fn open(path: &Path) -> Result<Self> {
        let database =
            open_and_migrate(path).with_context(|| format!("cannot open {}", path.display()))?;
        let (jobs, queue) = mpsc::sync_channel(MAX_WAITING_JOBS);
        std::thread::Builder::new().name("store".into()).spawn(move || work(&database, &queue))?;
        Ok(Self { path: Arc::new(path.into()), jobs, backlog: Arc::default() })
    }

    /// Runs the jobs that wait, and moves all changes from the write-ahead log into the database's
    /// own file. Later jobs fail.
    pub async fn close(&self) -> Result<()> {
        let (reply, outcome) = oneshot::channel();
        let jobs = self.jobs.clone();
        // The queue may be full, and then this waits.
        tokio::task::spawn_blocking(move || jobs.send(Order::Close(reply)).is_ok()).await?;
        outcome.await.context("the database is closed already")?
    }

    /// Reads the whole database on a connection of its own, so that no job has to wait.
    pub async fn examine(&self, depth: Depth) -> Result<Condition> {
        let path = self.path.clone();
        tokio::task::spawn_blocking(move || integrity::examine(&path, depth)).await?
    }

    /// Returns the number of jobs that have yet to run.
    pub fn backlog(&self) -> usize {
        self.backlog.load(Ordering::Relaxed)
    }

    /// Queues `job` at once, so jobs run in the order of these calls, awaited or not. `Ok` means
    /// that its changes are on disk; `Err`, that none is.
    pub fn run<T, F>(&self, job: F) -> impl Future<Output = Result<T>> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&Connection) -> Result<T> + Send + 'static,
    {
        let (reply, outcome) = oneshot::channel();
        let backlog = self.backlog.clone();
        backlog.fetch_add(1, Ordering::Relaxed);
        let queued = self.jobs.try_send(Order::Run(Box::new(move |database| {
            backlog.fetch_sub(1, Ordering::Relaxed);
            let result = atomically(database, job);
            Box::new(move |commit| {
                let _ =
                    reply.send(result.and_then(|value| {
                        commit.map(|()| value).map_err(|cause| anyhow!("{cause}"))
                    }));
            })
        })));
        // A job that the queue refuses drops `reply`, which is noticed below.
        if queued.is_err() {
            self.backlog.fetch_sub(1, Ordering::Relaxed);
        }
        async { outcome.await.context("the database is overloaded or closed")? }
    }

    /// Queues `job` as [`Self::run`] does, for a caller that does not wait for the result.
    pub fn submit<F>(&self, job: F)
    where
        F: FnOnce(&Connection) -> Result<()> + Send + 'static,
    {
        let _unread_result = self.run(job);
    }
}

fn execute(database: &Connection, statement: &str) -> rusqlite::Result<()> {
    database.prepare_cached(statement)?.execute([]).map(drop)
}

fn atomically<T>(database: &Connection, job: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
    // After some errors, a full disk among them, SQLite has ended the whole transaction.
    ensure!(!database.is_autocommit(), "cannot write to the database");
    execute(database, "SAVEPOINT job")?;
    let result = job(database);
    if result.is_err() {
        let _ = execute(database, "ROLLBACK TO job");
    }
    let released = execute(database, "RELEASE job");
    result.and_then(|value| Ok(released.map(|()| value)?))
}

fn work(database: &Connection, queue: &mpsc::Receiver<Order>) {
    let mut failing = false;
    while let Ok(first) = queue.recv() {
        let changes_before = database.total_changes();
        let begun = execute(database, "BEGIN");
        let mut closer = None;
        let mut finishes = Vec::new();
        for order in std::iter::once(first).chain(queue.try_iter().take(MAX_JOBS_PER_COMMIT)) {
            match order {
                Order::Run(job) => finishes.push(job(database)),
                Order::Close(reply) => closer = Some(reply),
            }
        }
        let commit = begun
            .and_then(|()| execute(database, "COMMIT"))
            .map_err(|error| format!("cannot write to the database: {error}"));
        match &commit {
            Err(cause) => {
                let _ = execute(database, "ROLLBACK");
                if !std::mem::replace(&mut failing, true) {
                    tracing::error!("{cause}; no lease is given until it can be stored");
                }
            }
            Ok(()) if failing && database.total_changes() != changes_before => {
                failing = false;
                tracing::info!("the database takes writes again");
            }
            Ok(()) => {}
        }
        finishes
            .into_iter()
            .for_each(|finish| finish(commit.as_ref().map(drop).map_err(String::as_str)));
        if let Some(reply) = closer {
            let _ = reply.send(reserve::checkpoint(database));
            return;
        }
    }
}

pub fn known_version(database: &Connection) -> Result<usize> {
    let version: usize = database.pragma_query_value(None, "user_version", |row| row.get(0))?;
    ensure!(
        version <= MIGRATIONS.len(),
        "a newer Rigboot wrote it (schema {version}); upgrade this one"
    );
    Ok(version)
}

/// Each of these jobs keeps a table that grows with time within its limit.
pub const PRUNING_JOBS: [fn(&Connection) -> Result<()>; 3] =
    [boots::drop_unused_environments, event_log::prune, access::prune_audit];

fn open_and_migrate(path: &Path) -> Result<Connection> {
    let mut database = Connection::open(path)?;
    let version = known_version(&database)?;
    database.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON; PRAGMA temp_store = MEMORY")?;
    // The log's file stays, since on a full disk the next start could not make a new one.
    database.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    database.set_prepared_statement_cache_capacity(128);
    migrate(&mut database, version..MIGRATIONS.len())?;
    changes::track(&database)?;
    Ok(database)
}

fn migrate(database: &mut Connection, steps: std::ops::Range<usize>) -> Result<()> {
    for (done, migration) in MIGRATIONS.iter().enumerate().take(steps.end).skip(steps.start) {
        let transaction = database.transaction()?;
        transaction.execute_batch(migration)?;
        transaction.pragma_update(None, "user_version", done + 1)?;
        transaction.commit()?;
    }
    Ok(())
}

/// Returns the file of an empty database, for a site that has lost its own. A head on it does not
/// take itself for new, and so releases nothing by itself.
pub fn replacement() -> Result<Vec<u8>> {
    let mut database = Connection::open_in_memory()?;
    migrate(&mut database, 0..MIGRATIONS.len())?;
    database.execute("INSERT INTO sqlite_sequence VALUES ('releases', 0)", [])?;
    Ok(database.serialize(rusqlite::MAIN_DB)?.to_vec())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_failed_job_leaves_nothing_and_spares_its_neighbours() {
        let data = tempfile::tempdir().unwrap();
        let store = Store::open(&data.path().join("db")).unwrap();
        let insert = |hash: &'static str, succeeds: bool| {
            store.run(move |database| {
                database.execute("INSERT INTO environments VALUES (?, x'')", [hash])?;
                ensure!(succeeds);
                Ok(())
            })
        };
        let outcomes = tokio::join!(insert("a", true), insert("b", false), insert("c", true));
        assert!(matches!(outcomes, (Ok(()), Err(_), Ok(()))));
        let other = Connection::open(data.path().join("db")).unwrap();
        let stored: String = other
            .query_one("SELECT group_concat(hash) FROM environments", [], |row| row.get(0))
            .unwrap();
        assert_eq!(stored, "a,c");
    }

    #[tokio::test]
    async fn after_a_close_the_database_is_whole_without_its_log_which_keeps_its_room() {
        use std::os::unix::fs::MetadataExt;

        let data = tempfile::tempdir().unwrap();
        let [path, log, copy] = ["db", "db-wal", "copy"].map(|name| data.path().join(name));
        let store = Store::open(&path).unwrap();
        reserve::set_aside(&store, 1 << 20).await.unwrap();
        store.submit(|database| {
            Ok(database.execute_batch("INSERT INTO environments VALUES ('last', x'')")?)
        });
        store.close().await.unwrap();
        assert!(store.run(|_| Ok(())).await.is_err());

        std::fs::copy(&path, &copy).unwrap();
        let query = "SELECT hash FROM environments";
        let hash = Connection::open(copy).unwrap().query_one(query, [], |row| row.get(0));
        assert_eq!(hash, Ok("last".to_owned()));
        let room = || std::fs::metadata(&log).unwrap().blocks() * 512;
        assert!(room() >= 1 << 20);
        Store::open(&path).unwrap().close().await.unwrap();
        assert!(room() >= 1 << 20, "neither a start nor a stop gives the room up");
    }

    #[test]
    fn a_newer_database_is_refused_untouched() {
        let data = tempfile::tempdir().unwrap();
        let path = data.path().join("db");
        Connection::open(&path).unwrap().pragma_update(None, "user_version", 99).unwrap();
        let before = std::fs::read(&path).unwrap();
        assert!(format!("{:#}", Store::open(&path).err().unwrap()).contains("newer Rigboot"));
        assert_eq!(std::fs::read(&path).unwrap(), before);
    }
}
