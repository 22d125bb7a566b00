//! Turns a profile into a kernel and initramfs, a recipe into a plugin, and users' software or
//! data into a volume.

mod build_context;
mod bytecode;
mod compression;
mod container;
mod container_image;
mod diagnosis;
mod elf;
mod engine;
mod exclusions;
mod files;
pub mod image;
mod kernel_module;
mod links;
mod pending_build;
pub mod plugin;
mod terminal;
mod tool;
pub mod volume;

pub use build_context::BuildContext;
pub use pending_build::PendingBuild;

/// No file is dated later, so that equal inputs give equal bytes. It is 2025-01-01: a password
/// that was last changed on day 0 counts as expired.
const SOURCE_DATE_EPOCH: u64 = 1_735_689_600;

/// Whether this machine can build images, and plugins that need a container.
pub async fn check_tools() -> [anyhow::Result<String>; 2] {
    [
        tool::require(&tool::FOR_IMAGES).map(|()| "the tools to build images are here".into()),
        check_engine().await.map(|()| "a container engine answers".into()),
    ]
}

pub async fn check_engine() -> anyhow::Result<()> {
    engine::Engine::connect().await.map(drop)
}

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        ..Default::default()
    }
}
