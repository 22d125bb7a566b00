//! A filler release: an image and plugins of the right form, which hold no system.
//!
//! A head signs, offers and serves them like real ones, and they take milliseconds to make.

use rigboot_delivery::store::Artifacts;
use rigboot_formats::image::{
    BIOS_LOADER, BIOS_LOADER_WITH_DRIVERS, GRUB, Image, SHIM, UEFI_LOADER, UEFI_LOADER_WITH_DRIVERS,
};
use rigboot_formats::plugin::{
    ArchiveMember, BuiltPlugin, MemberKind, Plugin, PluginInfo, PluginManifest, archive,
};
use rigboot_formats::version::V1;
use rigboot_formats::{Blob, Hash};

use crate::Data;

/// This is near the size of `undionly.kpxe`, so that a TFTP transfer takes many blocks.
const FILE_BYTES: usize = 72_000;

/// The plugin builder lists the root to check a plugin against it, so it is a real SquashFS.
const MAKE_ROOT: &str = "mkdir -p filler/{etc,opt,usr/bin,usr/lib}
    ln -s usr/bin usr/lib filler/
    touch filler/etc/{issue,issue.net,motd}
    mksquashfs filler filler.squashfs -quiet -no-progress -processors 1
    rm -r filler";

/// Adds files of random bytes to a data directory's artifacts.
pub struct Filler<'a> {
    data: &'a Data,
    store: Artifacts,
    random: fastrand::Rng,
}

impl<'a> Filler<'a> {
    pub fn new(data: &'a Data) -> Self {
        let store = Artifacts::in_data_dir(data.layout());
        Self { data, store, random: fastrand::Rng::with_seed(1) }
    }

    fn add_blob(&self, contents: Vec<u8>) -> Blob {
        self.store.add_file(self.data.write("filler.bin", contents).as_ref()).unwrap()
    }

    pub fn random_blob(&mut self, size: usize) -> Blob {
        let mut contents = vec![0; size];
        self.random.fill(&mut contents);
        self.add_blob(contents)
    }

    /// Returns an image with this root. Its other files are small and random.
    pub fn image(&mut self, root: Blob) -> Image {
        let loaders = [
            BIOS_LOADER,
            BIOS_LOADER_WITH_DRIVERS,
            UEFI_LOADER,
            UEFI_LOADER_WITH_DRIVERS,
            SHIM,
            GRUB,
        ];
        Image {
            format: V1,
            name: Default::default(),
            kernel_release: "1".into(),
            base: Hash::of(b""),
            root_mode: Default::default(),
            kernel: self.random_blob(FILE_BYTES),
            stage1: self.random_blob(FILE_BYTES),
            stage1_core: self.random_blob(FILE_BYTES),
            nic_drivers: Vec::new(),
            root,
            root_unpacked_size: 0,
            driver_packs: Default::default(),
            microcode: None,
            loaders: loaders.map(|name| (name.into(), self.random_blob(FILE_BYTES))).into(),
            // The plugin builder checks programs against this version.
            packages: [("libc6".into(), "2.41".into())].into(),
            features: Vec::new(),
        }
    }

    pub fn add_image(&self, image: &Image) {
        self.store.put_image(image).unwrap();
    }

    /// Adds a plugin with one random file of this size, and returns the plugin's archive.
    pub fn add_plugin(&mut self, info: PluginInfo, size: usize) -> Blob {
        self.add_plugin_with(info.into(), size)
    }

    pub fn add_plugin_with(&mut self, mut manifest: PluginManifest, size: usize) -> Blob {
        let contents = self.random_blob(size);
        let path = format!("opt/{}", manifest.info.name);
        let member = ArchiveMember::new(path, MemberKind::File { size: contents.size }, 0o644);
        manifest.info.unpacked_size = member.footprint();
        let mut writer = archive::Writer::new(Vec::new(), &manifest).unwrap();
        writer.append(&member, self.store.open(contents).unwrap()).unwrap();
        let archive = self.add_blob(writer.finish().unwrap());
        let plugin = Plugin { info: manifest.info, archive };
        let built = BuiltPlugin { plugin, parts: Vec::new(), origin: Default::default() };
        self.store.put_plugin(&built).unwrap();
        archive
    }
}

pub fn plugin_named(name: &str) -> PluginInfo {
    PluginInfo::new(name.parse().unwrap(), "1")
}

/// Adds an image and two plugins, under the names that the shared builds have.
pub(crate) fn add_artifacts(data: &Data) {
    let mut filler = Filler::new(data);
    data.shell(MAKE_ROOT);
    let root = filler.store.add_file(&data.path("filler.squashfs")).unwrap();
    let image = filler.image(root);
    filler.add_image(&image);
    let amdgpu = PluginInfo {
        pci: vec!["1002:*:03*".parse().unwrap()],
        packages: [("firmware-amd-graphics".into(), "1".into())].into(),
        ..plugin_named("amdgpu")
    };
    filler.add_plugin(amdgpu, FILE_BYTES);
    filler.add_plugin(plugin_named("pog-miner"), FILE_BYTES);
}
