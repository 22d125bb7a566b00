//! Creates and removes volumes for listed users.

use std::collections::{HashMap, VecDeque};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use rigboot_api::{VolumesInUse, paths};
use rigboot_delivery::client::Endpoint;
use rigboot_delivery::user_socket::{UserConnection, UserSocket};
use rigboot_formats::volume::{Owner, Version, VersionId};
use rigboot_formats::{DataDir, QuietLog};
use rigboot_image_builder::volume::Readers;
use rigboot_image_builder::volume::service::{Client, Connection, Message, Receiver, Target};
use rigboot_server::gc;
use rigboot_services::daemon::POLL;
use rigboot_team::ServiceDirectory;
use rigboot_team::accounts::Account;
use rigboot_team::audit::Outcome;
use rigboot_volumes::store::{NotOwner, VolumeStore};
use serde::Serialize;
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::remove;
use crate::context::Context;

const CONNECTIONS_PER_USER: usize = 8;
/// Each request may add a record to the audit log.
const REQUESTS_PER_MINUTE: usize = 120;
/// Each build takes about 600 MB of memory. A user has one at a time, and the others wait.
const BUILDS_AT_ONCE: usize = 4;
const REQUEST_TIME: Duration = Duration::from_secs(10);

fn socket(data: &DataDir) -> PathBuf {
    ServiceDirectory::of(data).path("volumes.sock")
}

/// Returns the way to the service if the caller is a listed user who cannot write to the store.
pub fn client_for_caller(data: &DataDir) -> Option<Client> {
    let volumes = data.volumes();
    let nearest = volumes.ancestors().find(|folder| folder.exists())?;
    let can_write = nix::unistd::access(nearest, nix::unistd::AccessFlags::W_OK).is_ok();
    let accounts = ServiceDirectory::of(data).accounts().ok()?;
    let is_listed = accounts.by_uid(nix::unistd::getuid().as_raw()).is_some();
    (is_listed && !can_write).then(|| Client { socket: socket(data) })
}

/// Never returns, since users must be able to log in whatever becomes of their volumes.
pub async fn serve(context: &Context) -> Result<()> {
    let mut log = QuietLog::default();
    // The head makes the socket's folder, and may start later.
    let mut socket = loop {
        let socket = UserSocket::listen(&socket(&context.data), CONNECTIONS_PER_USER);
        match log.report(socket.context("users cannot create volumes yet")) {
            Some(socket) => break socket,
            None => tokio::time::sleep(POLL).await,
        }
    };
    log.report(VolumeStore::in_data_dir(&context.data).mend_access());
    let builds = Arc::new(Semaphore::new(BUILDS_AT_ONCE));
    let mut quotas = HashMap::<u32, Quota>::new();
    loop {
        let UserConnection { uid, stream, permit } = socket.accept().await;
        let Ok(stream) = stream.into_std() else { continue };
        let admit = || {
            let accounts = ServiceDirectory::of(&context.data).accounts()?;
            let user = accounts.by_uid(uid).context("your account has no [[user]] entry")?;
            let quota = quotas.entry(uid).or_default();
            quota.admit(Instant::now())?;
            let permit = permit.with_context(|| {
                format!("a user may run {CONNECTIONS_PER_USER} volume commands at once; wait for one to end")
            })?;
            anyhow::Ok(Visit {
                data: context.data.clone(),
                head: context.api(),
                user: user.clone(),
                turns: [quota.build.clone(), builds.clone()],
                _permit: permit,
            })
        };
        match admit() {
            Ok(visit) => drop(tokio::task::spawn_blocking(move || visit.serve(stream))),
            Err(refusal) => {
                drop(Connection::new(stream).and_then(|mut own| own.answer::<()>(&Err(refusal))))
            }
        }
    }
}

/// What one user may ask of the service.
struct Quota {
    build: Arc<Semaphore>,
    recent: VecDeque<Instant>,
}

impl Default for Quota {
    fn default() -> Self {
        Self { build: Arc::new(Semaphore::new(1)), recent: VecDeque::new() }
    }
}

impl Quota {
    fn admit(&mut self, now: Instant) -> Result<()> {
        self.recent.retain(|&then| now - then < Duration::from_secs(60));
        ensure!(
            self.recent.len() < REQUESTS_PER_MINUTE,
            "a user may ask the volume service {REQUESTS_PER_MINUTE} times a minute; try again later"
        );
        self.recent.push_back(now);
        Ok(())
    }
}

/// One request of one user. It has a thread of its own.
struct Visit {
    data: DataDir,
    head: Endpoint,
    user: Account,
    turns: [Arc<Semaphore>; 2],
    _permit: OwnedSemaphorePermit,
}

impl Visit {
    fn serve(self, stream: UnixStream) -> Result<()> {
        stream.set_nonblocking(false)?;
        let connection = &mut Connection::new(stream)?;
        connection.set_patience(REQUEST_TIME)?;
        let store = VolumeStore::in_data_dir(&self.data);
        let store = &if self.user.admin { store } else { store.for_user(self.user.uid) };
        let user = Owner { name: self.user.name.to_string(), uid: self.user.uid };
        let receiver = Receiver { store, user, now_ms: rigboot_formats::unix_ms };
        let runtime = Handle::current();
        match connection.receive() {
            Ok(Message::Reuse(target, details)) => match receiver.reuse(&target, details) {
                Ok(None) => Ok(connection.answer(&Ok(None::<()>))?),
                outcome => self.conclude(&words_of(&target), &outcome, connection),
            },
            Ok(Message::Upload(target, plan)) => {
                let [own, shared] = &self.turns;
                let _turns =
                    (runtime.block_on(own.acquire())?, runtime.block_on(shared.acquire())?);
                runtime.block_on(self.collect_old_versions(store));
                let outcome = receiver.receive(&target, plan, connection);
                self.conclude(&words_of(&target), &outcome, connection)
            }
            Ok(Message::Remove(name)) => {
                let words = format!("volume remove {name}");
                let outcome = runtime.block_on(async {
                    let answers =
                        self.head.get::<VolumesInUse>(paths::VOLUMES_IN_USE).await.is_ok();
                    remove::remove(&self.data, store, name, answers.then_some(&self.head)).await
                });
                self.conclude(&words, &outcome, connection)
            }
            Err(error) => Ok(connection.answer::<()>(&Err(error))?),
        }
    }

    /// A user cannot run `release gc`, and old versions count towards the user's share of the disk.
    async fn collect_old_versions(&self, store: &VolumeStore) {
        let collect = async {
            let is_old = |id: &VersionId| {
                store.current(&id.name).is_ok_and(|now| now.is_none_or(|now| now.id() != *id))
            };
            let own = store.versions_of(self.user.uid)?;
            let old = Vec::from_iter(own.iter().map(Version::id).filter(is_old));
            if !old.is_empty() {
                let in_use = async || self.head.get(paths::VOLUMES_IN_USE).await;
                gc::collect_volumes(&self.data, |id| old.contains(id), false, in_use).await?;
            }
            anyhow::Ok(())
        };
        if let Err(error) = collect.await {
            eprintln!("the old volumes of {} stay for now: {error:#}", self.user.name);
        }
    }

    /// The record is written first, so that it exists whether or not the user waits for the answer.
    fn conclude<T: Serialize>(
        &self,
        words: &str,
        result: &Result<T>,
        connection: &mut Connection,
    ) -> Result<()> {
        let outcome = match result {
            Ok(_) => Outcome::Done,
            Err(error) if error.is::<NotOwner>() => Outcome::Forbidden,
            Err(_) => Outcome::Failed,
        };
        let user = &self.user.name;
        if let Err(error) = ServiceDirectory::of(&self.data).audit(user, words, outcome) {
            eprintln!("cannot record `{words}` of {user} ({outcome:?}): {error:#}");
        }
        Ok(connection.answer(result)?)
    }
}

fn words_of(Target { name, readers }: &Target) -> String {
    let flag = match readers {
        Readers::Owner => "",
        Readers::Users => " --shared",
        Readers::Public => " --public",
    };
    format!("volume create {name}{flag}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_has_few_requests_in_a_minute() {
        let (mut quota, start) = (Quota::default(), Instant::now());
        (0..REQUESTS_PER_MINUTE).for_each(|_| quota.admit(start).unwrap());
        let after = |seconds| start + Duration::from_secs(seconds);
        assert!(quota.admit(after(59)).unwrap_err().to_string().contains("times a minute"));
        assert!(quota.admit(after(60)).is_ok());
    }
}
