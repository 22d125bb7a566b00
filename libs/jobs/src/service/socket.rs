//! The Unix socket on which listed users reach the job service.

use std::convert::Infallible;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result};
use rigboot_delivery::user_socket::{UserConnection, UserSocket};
use rigboot_formats::{DataDir, QuietLog};
use rigboot_services::daemon::POLL;
use rigboot_spool::Spool;
use rigboot_team::ServiceDirectory;

use super::protocol::{Connection, Reply};
use super::requests::Caller;

/// Each connection has a thread, since it waits for the disk and for the user.
const CONNECTIONS_PER_USER: usize = 32;
/// The user's process may be syncing a large folder.
const STALL_TIME: Duration = Duration::from_secs(600);

pub(super) async fn listen(data: DataDir) -> Infallible {
    let path = Spool::in_data_dir(&data).service_socket();
    let mut log = QuietLog::default();
    let mut socket = loop {
        let socket = UserSocket::listen(&path, CONNECTIONS_PER_USER);
        match log.report(socket.context("listed users cannot reach the job service")) {
            Some(socket) => break socket,
            None => tokio::time::sleep(POLL).await,
        }
    };
    loop {
        let UserConnection { uid, stream, permit } = socket.accept().await;
        let Ok(stream) = stream.into_std() else { continue };
        let Some(permit) = permit else {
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
    stream.set_nonblocking(false)?;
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
