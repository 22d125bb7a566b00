//! Real programs, sockets, containers, firmware and kernels. These tests need root.

#![allow(clippy::unwrap_used)]

mod back_ends;
mod backups;
mod boots;
mod builders;
mod coinboot;
mod compose;
mod composition;
mod container_images;
mod dashboard;
mod diagnosis;
mod drivers;
mod failed_boots;
mod gpus;
mod interfaces;
mod inventory;
mod jobs;
mod manual;
mod matrix;
mod networks;
mod operations;
mod packages;
mod peers;
mod power;
mod protocols;
mod registration;
mod releases;
mod rollouts;
mod slurm;
mod space;
mod stored;
mod storms;
mod weights;
mod weights_at_length;
mod wire;
