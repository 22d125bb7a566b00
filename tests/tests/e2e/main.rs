//! Real programs, sockets, containers, firmware and kernels. These tests need root.

#![allow(clippy::unwrap_used)]

mod back_ends;
mod boots;
mod builders;
mod coinboot;
mod compose;
mod composition;
mod container_images;
mod diagnosis;
mod drivers;
mod failed_boots;
mod gpus;
mod matrix;
mod networks;
mod protocols;
mod registration;
mod releases;
mod space;
mod stand_in;
mod storms;
