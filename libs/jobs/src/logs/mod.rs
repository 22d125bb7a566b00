//! A command's output while it runs: on its way to the head, and from there to a terminal.

mod buffer;
mod page;

pub use buffer::LogBuffer;
pub use page::{LogPage, LogPiece, LogQuery};
