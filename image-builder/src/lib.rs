//! Turns a profile into a kernel and initramfs, and a recipe into a plugin.

mod elf;
mod exclusions;
mod files;
pub mod image;
pub mod plugin;
mod tool;
mod workshop;

pub use workshop::Workshop;

/// Whether this machine can build images, and plugins that need a container.
pub async fn check_tools() -> [anyhow::Result<String>; 2] {
    [
        tool::require(&tool::FOR_IMAGES).map(|()| "the tools to build images are here".into()),
        plugin::container::Engine::connect().await.map(|_| "a container engine answers".into()),
    ]
}
