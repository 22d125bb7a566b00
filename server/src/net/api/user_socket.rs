//! The Unix socket on which listed users reach the API.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use axum::{Extension, Router};
use rigboot_delivery::user_socket::{UserConnection, UserSocket};

use crate::net::http::serve_connection;

/// No user can take all of the head's open files.
const CONNECTIONS_PER_USER: usize = 64;

/// The UID of the process that has opened the connection.
#[derive(Clone, Copy)]
pub struct PeerUid(pub u32);

pub fn listen(path: &Path, routes: Router) -> Result<impl Future<Output = ()> + use<>> {
    let folder = path.with_file_name("");
    // The folder's mode must not depend on the umask.
    fs::create_dir_all(&folder)
        .and_then(|()| fs::set_permissions(&folder, Permissions::from_mode(0o755)))
        .with_context(|| format!("cannot create {}", folder.display()))?;
    let mut socket = UserSocket::listen(path, CONNECTIONS_PER_USER)?;
    Ok(async move {
        loop {
            if let UserConnection { uid, stream, permit: Some(permit) } = socket.accept().await {
                let routes = routes.clone().layer(Extension(PeerUid(uid)));
                tokio::spawn(async move {
                    serve_connection(Box::new(stream), routes, None).await;
                    drop(permit);
                });
            }
        }
    })
}
