//! Turns the volumes that a job file names into the versions that the job keeps.

use std::fs::File;

use anyhow::{Context, Result};
use rigboot_containers::image::require_an_image;
use rigboot_containers::reference::VolumeReference;
use rigboot_formats::volume::{CudaVersion, Version, VersionId};
use rigboot_spool::runs::TaskSpec;
use rigboot_volumes::store::VolumeStore;

use crate::sandbox::Sandbox;
use crate::spec::Spec;

/// The versions for one job. Garbage collection spares them while this value lives.
#[derive(Default)]
pub struct JobVolumes {
    image: Option<VersionId>,
    volumes: Vec<VersionId>,
    cuda: Option<CudaVersion>,
    _holds: Vec<File>,
}

impl JobVolumes {
    /// A plain name stands for its version in `kept` while that is stored, or else for the current
    /// one.
    pub fn resolve(spec: &Spec, sandbox: &Sandbox, kept: &TaskSpec) -> Result<Self> {
        let mut found = Self::default();
        let mut find = |reference: &VolumeReference| {
            let store = sandbox.store().context("this machine has no volumes")?;
            let version = version_of(reference, store, kept)?;
            version.require_reader(sandbox.uid())?;
            found._holds.push(store.hold(&version.id())?);
            found.cuda = found.cuda.max(version.description.cuda);
            anyhow::Ok(version)
        };
        let image = spec.image.as_ref().map(&mut find).transpose()?;
        image.iter().try_for_each(require_an_image)?;
        let volumes = spec.volumes().map(|reference| Ok(find(reference)?.id()));
        let volumes = volumes.collect::<Result<_>>()?;
        Ok(Self { image: image.map(|image| image.id()), volumes, ..found })
    }

    pub fn put_into(&self, task: TaskSpec) -> TaskSpec {
        TaskSpec {
            image: self.image.clone(),
            volumes: self.volumes.clone(),
            cuda: self.cuda,
            ..task
        }
    }
}

fn version_of(
    reference: &VolumeReference,
    store: &VolumeStore,
    kept: &TaskSpec,
) -> Result<Version> {
    let VolumeReference { name, hash } = reference;
    if let Some(hash) = *hash {
        let id = VersionId { name: name.clone(), hash };
        return store.version(&id)?.with_context(|| {
            format!("version {} is not stored; see `rigboot volume show {name}`", id.short())
        });
    }
    let earlier = kept.versions().find(|id| id.name == *name).map(|id| store.version(id));
    earlier.transpose()?.flatten().map_or_else(|| store.require_current(name), Ok)
}
