//! The Unix socket on which listed users reach the API. The kernel says who is calling.

use std::collections::HashMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::{Extension, Router};
use rigboot_delivery::client::with_short_socket_path;
use tokio::net::UnixListener;
use tokio::sync::Semaphore;

use crate::net::http::serve_connection;

/// No user can take all of the head's open files.
const CONNECTIONS_PER_USER: usize = 64;

/// The UID of the process that has opened the connection.
#[derive(Clone, Copy)]
pub struct PeerUid(pub u32);

pub fn listen(path: &Path, routes: Router) -> Result<impl Future<Output = ()> + use<>> {
    let _ = fs::remove_file(path);
    let listener = (path.parent().map_or(Ok(()), fs::create_dir_all))
        .and_then(|()| with_short_socket_path(path, |path| UnixListener::bind(path)))
        .with_context(|| format!("cannot listen on {}", path.display()))?;
    // Neither mode may depend on the umask.
    fs::set_permissions(path.with_file_name("."), Permissions::from_mode(0o755))?;
    fs::set_permissions(path, Permissions::from_mode(0o666))?;
    let mut permits = HashMap::new();
    Ok(async move {
        loop {
            let accepted = listener.accept().await;
            let Ok((uid, stream)) =
                accepted.and_then(|(stream, _)| Ok((stream.peer_cred()?.uid(), stream)))
            else {
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let own = permits
                .entry(uid)
                .or_insert_with(|| Arc::new(Semaphore::new(CONNECTIONS_PER_USER)));
            if let Ok(permit) = own.clone().try_acquire_owned() {
                let routes = routes.clone().layer(Extension(PeerUid(uid)));
                tokio::spawn(async move {
                    serve_connection(Box::new(stream), routes, None).await;
                    drop(permit);
                });
            }
        }
    })
}
