//! Where the builder, the init, the agent and the workers meet in a node's file system.

/// In stage 1: its settings, and the root when one is appended.
pub const STAGE1_SETTINGS: &str = "/stage1.json";
pub const STAGE1_ROOT: &str = "/root.squashfs";

pub const STAGE2: &str = "/usr/lib/rigboot/init2";
/// Has [`STAGE2`] bring a running node up to date with its settings.
pub const APPLY_ARGUMENT: &str = "--apply-settings";
/// The image's [`crate::image::DriverPackAliases`].
pub const DRIVER_PACKS: &str = "/usr/lib/rigboot/driver-packs.json";

/// A node's `PATH`, unless the environment sets another.
pub const SEARCH_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub const RUN_DIR: &str = "/run/rigboot";
/// This boot's [`crate::wire::Credentials`], readable by root only.
pub const CREDENTIALS: &str = "/run/rigboot/credentials.json";
/// This boot's [`crate::wire::Report`], handed from stage to stage.
pub const REPORT: &str = "/run/rigboot/report.json";
/// While a plugin keeps a file in here, the node is not ready, and the file says why.
pub const HOLDS: &str = "/run/rigboot/not-ready";
/// The list of [`crate::wire::NodeInterface`] that the init has set up.
pub const INTERFACES: &str = "/run/rigboot/interfaces.json";
/// The units that a proof has frozen, one to a line.
pub const PAUSED_UNITS: &str = "/run/rigboot/paused";
/// One file for each of the node's secrets, readable by root only.
pub const SECRETS: &str = "/run/rigboot/secrets";
pub const WORKER_SOCKET: &str = "/run/rigboot/agent.sock";
/// The volume daemon's socket, mounts and state. Unlike [`RUN_DIR`], jobs see this folder.
pub const VOLUMES_RUN_DIR: &str = "/run/rigboot-volumes";
pub const VOLUMES_SOCKET: &str = "/run/rigboot-volumes/socket";
/// An image has this program exactly if it has the volume daemon.
pub const RUN_PROGRAM: &str = "/usr/bin/rigboot-run";

/// The operator's own units belong to this, and run only while the node is proved.
pub const WORK_TARGET: &str = "rigboot-work.target";
