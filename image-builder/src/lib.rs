//! Turns a profile into a kernel and initramfs, and a recipe into a plugin.

mod elf;
mod exclusions;
mod files;
pub mod image;
pub mod plugin;
mod tool;
mod workshop;

pub use workshop::Workshop;
