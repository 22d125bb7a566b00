//! A Unix socket that every user of the machine may open. The kernel says who is calling.

use std::collections::HashMap;
use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::fcntl::AT_FDCWD;
use nix::sys::stat::{FchmodatFlags, Mode, fchmodat};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::client::with_short_socket_path;

/// Accepting fails while the process has too many open files, which soon passes.
const RETRY_DELAY: Duration = Duration::from_millis(100);

pub struct UserSocket {
    listener: UnixListener,
    connections_per_user: usize,
    open_connections: HashMap<u32, Arc<Semaphore>>,
}

pub struct UserConnection {
    pub uid: u32,
    pub stream: UnixStream,
    /// The connection counts against its user's limit until this is dropped. A connection that is
    /// past the limit has none, and must be refused.
    pub permit: Option<OwnedSemaphorePermit>,
}

impl UserSocket {
    /// Replaces an earlier socket in one step, since callers take a missing one for no service.
    pub fn listen(path: &Path, connections_per_user: usize) -> Result<Self> {
        let listen = || {
            let draft = path.with_extension("new");
            let _ = fs::remove_file(&draft);
            let listener = with_short_socket_path(&draft, |path| UnixListener::bind(path))?;
            // The folder's owner could put a link in the socket's place.
            let mode = Mode::from_bits_truncate(0o666);
            fchmodat(AT_FDCWD, &draft, mode, FchmodatFlags::NoFollowSymlink)?;
            fs::rename(draft, path).map(|()| listener)
        };
        let listener = listen().with_context(|| format!("cannot listen on {}", path.display()))?;
        Ok(Self { listener, connections_per_user, open_connections: HashMap::new() })
    }

    pub async fn accept(&mut self) -> UserConnection {
        let (uid, stream) = loop {
            let accepted = self.listener.accept().await;
            match accepted.and_then(|(stream, _)| Ok((stream.peer_cred()?.uid(), stream))) {
                Ok(caller) => break caller,
                Err(_) => tokio::time::sleep(RETRY_DELAY).await,
            }
        };
        let limit = || Arc::new(Semaphore::new(self.connections_per_user));
        let own = self.open_connections.entry(uid).or_insert_with(limit);
        UserConnection { uid, stream, permit: own.clone().try_acquire_owned().ok() }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[tokio::test]
    async fn a_new_socket_replaces_the_old_and_names_and_limits_its_callers() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("users.sock");
        let _old = UserSocket::listen(&path, 1).unwrap();
        let mut socket = UserSocket::listen(&path, 2).unwrap();
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o666);

        let mut connect = async || {
            let _client = UnixStream::connect(&path).await.unwrap();
            socket.accept().await
        };
        let [first, second, third] = [connect().await, connect().await, connect().await];
        assert_eq!(first.uid, nix::unistd::geteuid().as_raw());
        assert!(first.permit.is_some() && second.permit.is_some() && third.permit.is_none());
        drop(first);
        assert!(connect().await.permit.is_some());
    }
}
