//! `rigboot volume create`.
//!
//! Every source becomes one tar stream, which mksquashfs reads. So nothing is unpacked on the way,
//! and owners and modes need no root. A build works in a draft of the volume store, and does not
//! take the lock that builds of images and plugins share.

mod caller;
mod cuda;
mod dockerfile;
mod folder;
mod image;
mod limits;
mod logins;
mod outside_links;
mod pack;
mod pip;
mod registry;
mod root;
pub mod service;
mod sweeper;
mod workplace;

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, bail};
use rigboot_formats::volume::{BuildRecord, CudaVersion, Description, Version, VolumeKind};
use rigboot_formats::{DataDir, Hash, Name};
use rigboot_volumes::store::VolumeStore;
use serde::{Deserialize, Serialize};

use self::dockerfile::BuiltImage;
use self::folder::Folder;
use self::image::ImageFile;
use self::pack::Packed;
use self::pip::PythonImage;
use self::registry::RemoteImage;
use self::service::{Client, Frame, Message, Summary};
pub use self::sweeper::sweep_after_build;
use self::workplace::Workplace;
use crate::{diagnosis, tool};

/// Raise this when the same inputs must give other contents. An upgrade alone builds no volume
/// again, because that would install newer packages unasked.
const BUILD_LOGIC: u32 = 1;

pub enum Source {
    Folder(PathBuf),
    /// A registry's name for an image, or the path of a saved image.
    Image(String),
    Dockerfile(PathBuf),
    Pip {
        requirements: PathBuf,
        debian_mirror: Option<String>,
    },
}

pub struct Request {
    pub name: Name,
    pub source: Source,
    pub readers: Readers,
    pub cuda: CudaChoice,
    /// Build even if a stored version has the same inputs.
    pub refresh: bool,
    /// The way to the volume service, for a user who cannot write to the store.
    pub service: Option<Client>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Readers {
    /// The operator's volumes have no owner, so for them this means [`Self::Users`].
    Owner,
    /// Every user of an approved node.
    Users,
    /// Every user of any node.
    Public,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum CudaChoice {
    FromContents,
    Given(Option<CudaVersion>),
}

#[derive(Serialize, Deserialize)]
pub struct Created {
    pub version: Version,
    /// The version that the name stood for until now.
    pub before: Option<Version>,
}

/// What is known of a version before it is packed.
#[derive(Clone, Serialize, Deserialize)]
pub struct Details {
    kind: VolumeKind,
    source: String,
    inputs: Hash,
    cuda: CudaChoice,
}

impl Details {
    fn describe(&self, readers: Readers, packed: &Packed) -> Description {
        Description {
            kind: self.kind,
            public: readers == Readers::Public,
            source: self.source.clone(),
            files: packed.files,
            unpacked_size: packed.bytes,
            cuda: match self.cuda {
                CudaChoice::FromContents => packed.cuda,
                CudaChoice::Given(version) => version,
            },
            build: Some(Box::new(BuildRecord { inputs: self.inputs, cuda_found: packed.cuda })),
            owner: None,
            owner_only: false,
        }
    }
}

/// A source that has been looked at, but not yet built.
trait Contents {
    const KIND: VolumeKind;

    /// Names the source for people, without credentials.
    fn source(&self) -> String;
    /// Changes whenever the source does.
    fn inputs(&self) -> impl Serialize;
    async fn pack(&self, workplace: &Workplace) -> Result<Packed>;
}

/// Makes a new version of a volume. The name keeps its old version until the new one is whole.
///
/// `sweeper` must be a command that calls [`sweep_after_build`]. If the request goes through the
/// volume service, `data` is a folder of the user's for the build's own files.
pub async fn create(
    data: &DataDir,
    request: &Request,
    sweeper: Command,
    now_ms: fn() -> u64,
) -> Result<Created> {
    let created = async {
        match (&request.service, &request.source) {
            (None, _) => tool::require(&[("mksquashfs", "squashfs-tools")])?,
            (Some(_), Source::Pip { .. } | Source::Dockerfile(_)) => bail!(
                "--pip and --dockerfile build as root, so only the operator may use them; build an \
                 image elsewhere and name it with --image, or ask the operator to run this with sudo"
            ),
            (Some(_), _) => {}
        }
        let store = VolumeStore::in_data_dir(data);
        store.require_room_for(&request.name)?;
        let workplace = Workplace::open(data, &store, sweeper, request)?;
        let build = Build { store, workplace, request, now_ms };
        let workplace = &build.workplace;
        match &request.source {
            Source::Folder(path) => {
                let folder = Folder::scan(path, workplace)?;
                build.finish(folder).await
            }
            Source::Image(path) if image::is_path(path) => {
                let image = ImageFile::open(path.as_ref(), workplace)?;
                build.finish(image).await
            }
            Source::Image(reference) => {
                let image = RemoteImage::look_up(reference, workplace)?;
                build.finish(image).await
            }
            Source::Dockerfile(path) => {
                let image = BuiltImage::build(path, &request.name, workplace).await?;
                build.finish(image).await
            }
            Source::Pip { requirements, debian_mirror } => {
                let image = PythonImage::plan(requirements, debian_mirror.clone(), workplace)?;
                build.finish(image).await
            }
        }
    };
    created.await.map_err(|error| diagnosis::explain(error, data))
}

struct Build<'a> {
    store: VolumeStore,
    workplace: Workplace,
    request: &'a Request,
    now_ms: fn() -> u64,
}

impl Build<'_> {
    async fn finish<C: Contents>(self, contents: C) -> Result<Created> {
        let Request { name, readers, cuda, refresh, .. } = self.request;
        let inputs = Hash::of(&serde_json::to_vec(&(BUILD_LOGIC, contents.inputs()))?);
        let details = Details { kind: C::KIND, source: contents.source(), inputs, cuda: *cuda };
        let reused = match &self.workplace.service {
            _ if *refresh => None,
            Some((client, target)) => {
                client.ask(&Message::Reuse(target.clone(), details.clone()))?.0
            }
            None => reuse(&self.store, name, inputs, |packed| details.describe(*readers, &packed))?,
        };
        if let Some(created) = reused {
            self.workplace.sweeper.keep_images();
            return Ok(created);
        }
        let packed = contents.pack(&self.workplace).await?;
        self.workplace.say("writing the index");
        if let Some(mut upload) = packed.upload {
            return upload.ask(&Frame::End(Summary { details, cuda_found: packed.cuda }));
        }
        let description = details.describe(*readers, &packed);
        let before = self.store.current(name).unwrap_or_default();
        let Workplace { draft, sweeper, .. } = self.workplace;
        let version = self.store.publish(draft, name, description, (self.now_ms)())?;
        sweeper.keep_images();
        Ok(Created { version, before })
    }
}

/// Makes the newest stored version current that was built from these inputs and still has its files.
fn reuse(
    store: &VolumeStore,
    name: &Name,
    inputs: Hash,
    describe: impl FnOnce(Packed) -> Description,
) -> Result<Option<Created>> {
    // A damaged record must not stop the build that replaces it.
    let found = store.versions(name).unwrap_or_default().into_iter().find_map(|version| {
        let Description { files, unpacked_size, ref build, .. } = version.description;
        let build = build.as_ref().filter(|build| build.inputs == inputs)?;
        let size = store.squashfs_path(&version.id()).metadata().ok()?.len();
        let whole = size == version.squashfs.size && store.index_path(&version.id()).exists();
        let packed = Packed { files, bytes: unpacked_size, cuda: build.cuda_found, upload: None };
        whole.then_some((version, packed))
    });
    let Some((stored, packed)) = found else { return Ok(None) };
    let before = store.current(name).unwrap_or_default();
    let version = Version { description: describe(packed), ..stored };
    store.make_current(&version)?;
    Ok(Some(Created { version, before }))
}
