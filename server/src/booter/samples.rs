//! Inputs for the unit tests of the boot decision, and of the layers above it.

use std::collections::BTreeMap;
use std::sync::Arc;

use rigboot_formats::image::Image;
use rigboot_formats::release::{Release, SignedRelease};
use rigboot_formats::wire::Stage;
use rigboot_formats::{Blob, Hex, Mac};
use serde_json::json;

use super::decision::decide;
use super::inputs::{BootInputs, SiteInputs};
use crate::model::boot::Boot;
use crate::model::release::{Catalog, ReleasePointer, StoredRelease};
use crate::model::secret::{Secret, SecretSet};

pub const MAC: Mac = Mac([2, 0, 0, 0, 0, 1]);
/// With these settings the node is known, and named `one`.
pub const LISTED: &str = "[[node]]\nmac = '02:00:00:00:00:01'\nname = 'one'\n";
pub const DERIVED_MUNGE_KEY: [u8; 32] = [7; 32];

/// Every file of the image is this one blob.
pub fn image(blob: Blob) -> Image {
    let image = json!({
        "format": 1, "name": "default", "kernel_release": "6.12", "base": blob.hash,
        "root_mode": "overlay", "kernel": blob, "stage1": blob, "stage1_core": blob,
        "nic_drivers": [], "root": blob, "root_unpacked_size": 0,
        "loaders": {"snponly.efi": blob}, "packages": {},
    });
    serde_json::from_value(image).unwrap()
}

/// With `slurm_for`, the release has the plugin `slurm` for those groups. No group means all.
pub fn release(number: u32, slurm_for: Option<&[&str]>) -> StoredRelease {
    let blob = Blob::of(&number.to_be_bytes());
    let slurm = slurm_for.map(|groups| {
        json!({
            "format": 1, "name": "slurm", "version": "1", "description": "", "depends": [],
            "needs": {"plugins": {}}, "pci": [], "supports": [], "unsigned_modules": [],
            "packages": {}, "unpacked_size": 0, "archive": blob, "groups": groups,
        })
    });
    let contents = json!({"format": 1, "image": image(blob), "plugins": Vec::from_iter(slurm)});
    let contents: Release = serde_json::from_value(contents).unwrap();
    let signed = SignedRelease::sign(&contents, &[1; 32].into()).unwrap();
    StoredRelease { number, id: signed.id(), signed, contents, note: String::new(), created_ms: 0 }
}

/// The catalog has releases 1 to 3, and each of the groups points to the given release.
pub fn catalog(pointers: &[(&str, u32)], slurm_for: Option<&[&str]>) -> Arc<Catalog> {
    let pointers = pointers.iter().map(|&(group, current)| {
        (group.parse().unwrap(), ReleasePointer { current, previous: None })
    });
    let releases = (1..=3).map(|number| release(number, slurm_for));
    Arc::new(Catalog::new(releases.collect(), BTreeMap::from_iter(pointers)))
}

/// Each secret is given by its audience and its name. Its value is its audience.
pub fn secrets(all: &[(&str, &str)]) -> Arc<SecretSet> {
    let secret = |(&(audience, name), number): (&(&str, &str), i64)| Secret {
        number,
        audience: audience.parse().unwrap(),
        name: name.parse().unwrap(),
        value: audience.into(),
        set_ms: 0,
    };
    Arc::new(SecretSet::new(all.iter().zip(1..).map(secret).collect(), DERIVED_MUNGE_KEY))
}

/// The site has this `rigboot.toml`, boots release 2, and has no secrets.
pub fn inputs(settings: &str) -> BootInputs {
    let site = SiteInputs {
        config: Arc::new(crate::config::tests::parse(settings).unwrap()),
        catalog: catalog(&[("default", 2)], None),
        secrets: secrets(&[]),
    };
    BootInputs {
        site,
        mac: MAC,
        attributes: Arc::default(),
        flags: Default::default(),
        pinned_release: None,
    }
}

/// The boot began at time 0, with the plan that empty settings give.
pub fn boot(stage: Stage) -> Boot {
    Boot {
        number: 1,
        id: Hex([0; 16]),
        mac: MAC,
        started_ms: 0,
        updated_ms: 0,
        address: None,
        plan: Some(decide(&inputs(""), &Default::default()).unwrap().plan),
        inventory: None,
        stage: Some(stage),
        problem: None,
        proof: Default::default(),
        milestone: None,
        units: Vec::new(),
        unapplied: None,
        shutdown: None,
    }
}
