//! The `jobs/` directory, and all that passes through it.
//!
//! A job's controller runs the user's commands, so this directory is its only way to the head. The
//! controller leaves run requests here. The head passes them to nodes, and stores their results.
//! Both may restart at any time, since every file is written whole, and a result only once.

pub mod batch_output;
pub mod cluster;
mod directory;
pub mod file_names;
pub mod logs;
mod new_files;
mod owner;
pub mod progress;
mod ranks;
pub mod reserve;
pub mod runs;
pub mod service;
pub mod suspects;

pub use directory::{JobDirectory, JobManifest, Spool};
pub use new_files::NewFiles;
pub use owner::JobOwner;
