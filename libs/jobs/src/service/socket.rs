//! The Unix socket on which listed users reach the job service. The kernel says who is calling.

use std::collections::HashMap;
use std::convert::Infallible;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use rigboot_delivery::client::with_short_socket_path;
use rigboot_formats::DataDir;
use rigboot_spool::Spool;
use rigboot_team::ServiceDirectory;
use tokio::sync::Semaphore;

use super::protocol::{Connection, Reply};
use super::requests::Caller;

/// Each connection has a thread, since it waits for the disk and for the user.
const CONNECTIONS_PER_USER: usize = 32;
/// The user's process may be syncing a large folder.
const STALL_TIME: Duration = Duration::from_secs(600);

pub(super) fn keep_listening(data: &DataDir) {
    loop {
        let Err(error) = listen(data);
        eprintln!("listed users cannot reach the job service: {error:#}");
        std::thread::sleep(Duration::from_secs(10));
    }
}

fn listen(data: &DataDir) -> Result<Infallible> {
    let path = Spool::in_data_dir(data).service_socket();
    // The head's user could put a link in the socket's place, so it gets its mode in a folder of ours.
    let folder = tempfile::Builder::new()
        .prefix(".socket")
        .permissions(Permissions::from_mode(0o700))
        .tempdir_in(data.jobs())?;
    let draft = folder.path().join("socket");
    let listener = with_short_socket_path(&draft, |path| {
        let listener = UnixListener::bind(path)?;
        fs::set_permissions(path, Permissions::from_mode(0o666)).map(|()| listener)
    })?;
    fs::rename(draft, &path).with_context(|| format!("cannot create {}", path.display()))?;
    drop(folder);
    let mut permits = HashMap::new();
    loop {
        let (stream, _) = listener.accept()?;
        let Ok(uid) = getsockopt(&stream, PeerCredentials).map(|peer| peer.uid()) else { continue };
        let own =
            permits.entry(uid).or_insert_with(|| Arc::new(Semaphore::new(CONNECTIONS_PER_USER)));
        let Ok(permit) = own.clone().try_acquire_owned() else {
            let refusal = format!("you have {CONNECTIONS_PER_USER} requests open; try again");
            let _ = Connection::new(stream).send(&Reply::<()>::Failed(refusal));
            continue;
        };
        let data = data.clone();
        let _ = std::thread::Builder::new().spawn(move || {
            let _ = serve(&data, uid, stream);
            drop(permit);
        });
    }
}

fn serve(data: &DataDir, uid: u32, stream: UnixStream) -> Result<()> {
    stream.set_read_timeout(Some(STALL_TIME))?;
    stream.set_write_timeout(Some(STALL_TIME))?;
    let mut connection = Connection::new(stream);
    let mut answer = || {
        let accounts = ServiceDirectory::of(data).accounts().unwrap_or_default();
        let account = accounts
            .by_uid(uid)
            .context("your account has no [[user]] entry; run this with sudo")?;
        let request = connection.receive_from_user()?;
        Caller { data, account, spool: Spool::in_data_dir(data) }.answer(request, &mut connection)
    };
    answer().or_else(|error| connection.send(&Reply::<()>::Failed(format!("{error:#}"))))
}
