//! How a user with no privilege makes a volume.
//!
//! The user's own process reads the folder or pulls the image, and sends the files to the volume
//! service, which runs as root. It does not send a SquashFS, because every node's kernel would
//! then parse bytes of the user's choice.

mod client;
mod receiver;
mod room;
mod wire;

pub use client::Client;
pub use receiver::Receiver;
pub use wire::{Connection, Message, Target};
pub(super) use wire::{Frame, Summary};
