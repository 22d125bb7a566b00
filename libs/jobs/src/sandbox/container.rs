//! The container of a command that runs in an image.
//!
//! crun starts it inside the usual sandbox, and gives it only what that sandbox has. So all of the
//! sandbox's limits hold, and the image needs no shell or other program of its own for them.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;
use nix::unistd::{Gid, Uid};
use rigboot_containers::bundle::{Bundle, Container};
use rigboot_containers::cdi::Gpus;
use rigboot_containers::host;
use rigboot_containers::image::Image;
use rigboot_formats::volume::{VOLUMES, VersionId};

use super::Purpose;
use super::directory::WORK;
use super::launch::{Launch, NOT_INHERITED, groups_for};

/// crun finds the image and the bundle here. The command sees neither path.
pub(super) const IMAGE_PATH: &str = "/run/rigboot/image";
pub(super) const BUNDLE_PATH: &str = "/run/rigboot/bundle";

pub(super) struct Contained {
    pub image: PathBuf,
    pub bundle: Bundle,
    pub gpus: Gpus,
}

impl Contained {
    pub fn prepare(
        launch: &Launch,
        image: &VersionId,
        gpus: Gpus,
        words: &[String],
        environment: &BTreeMap<String, String>,
    ) -> Result<Self> {
        let (mut inherited, mut shared) = match launch.purpose {
            Purpose::NodeRun => (host::variables(), host::node_folders()),
            _ => (BTreeMap::new(), launch.sandbox.shared.clone()),
        };
        inherited.retain(|name, _| !NOT_INHERITED.contains(&name.as_str()));
        shared.extend((!launch.volumes.is_empty()).then(|| VOLUMES.into()));
        shared.extend(launch.shared_home().map(PathBuf::from).filter(|home| home.is_dir()));
        let (uid, gid) = match Uid::effective() {
            uid if uid.is_root() => {
                (launch.directory.user.uid.into(), launch.directory.user.gid.into())
            }
            uid => (uid, Gid::effective()),
        };
        let container = Container {
            image: &Image::at(&launch.mounts.reach(image))?,
            image_path: IMAGE_PATH.as_ref(),
            words,
            inherited,
            own: environment.clone().into_iter().chain(launch.identity()).collect(),
            working_directory: WORK.into(),
            uid,
            gid,
            groups: groups_for(gpus.devices.values(), gid.as_raw()),
            shared,
            empty_home: None,
            gpus: &gpus,
            has_network: matches!(launch.purpose, Purpose::NodeRun | Purpose::LocalRun),
            has_terminal: false,
        };
        let bundle = container.write_bundle(&launch.directory.outside("/"))?;
        Ok(Self { image: launch.mounts.paths[image].clone(), bundle, gpus })
    }
}
