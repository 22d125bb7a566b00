//! The user's end of the volume service.

use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use anyhow::{Context, Result};
use rigboot_delivery::client::with_short_socket_path;
use serde::de::DeserializeOwned;

use super::wire::{Connection, Message};

#[derive(Clone)]
pub struct Client {
    pub socket: PathBuf,
}

impl Client {
    /// Returns the first answer, and the connection for those requests that go on.
    pub fn ask<T: DeserializeOwned>(&self, message: &Message) -> Result<(T, Connection)> {
        let stream = with_short_socket_path(&self.socket, |path| UnixStream::connect(path));
        let stream = stream.with_context(|| {
            let socket = self.socket.display();
            format!("ask an admin to start `rigboot login`; no volume service answers at {socket}")
        })?;
        let mut connection = Connection::new(stream)?;
        Ok((connection.ask(message)?, connection))
    }
}
