//! Small volumes for the tests of containers.

use std::process::Command;

use rigboot_formats::command::output_of;
use rigboot_formats::volume::{Description, Version, VolumeKind};
use rigboot_volumes::store::VolumeStore;

use crate::Data;

/// The image has no `/bin/sh` and no mount point. Only root may enter its `/root`.
const BUSYBOX_TREE: &str = r#"
    busybox=$(command -v busybox)
    mkdir -p tools etc srv/app usr/share; mkdir -m 700 root
    cp "$busybox" tools/busybox
    for library in $(ldd "$busybox" | grep -o '/[^ ]*'); do cp -L --parents "$library" .; done
    for name in $(busybox --list); do [ "$name" = busybox ] || ln -s busybox "tools/$name"; done
    ln -s /run/absent etc/resolv.conf
    echo image >usr/share/origin; echo private >root/secret
"#;

impl Data {
    /// Publishes what a script puts into its empty directory.
    pub fn publish_volume(&self, name: &str, description: Description, script: &str) -> Version {
        let store = VolumeStore::in_data_dir(&self.0);
        let draft = store.draft().unwrap();
        let pack = "mksquashfs . ../squashfs -quiet -no-progress -comp zstd";
        let script = format!("umask 022; mkdir tree; cd tree\n{script}\n{pack}");
        output_of(Command::new("sh").args(["-ec", &script]).current_dir(draft.path())).unwrap();
        store
            .publish(draft, &name.parse().unwrap(), description, rigboot_formats::unix_ms())
            .unwrap()
    }

    /// Publishes a volume whose file `weights` holds this line.
    pub fn publish_model(&self, name: &str, line: &str) -> Version {
        self.publish_volume(name, Description::default(), &format!("echo {line} >weights"))
    }

    /// Publishes an image of BusyBox that sets the variable `EDITION`.
    pub fn publish_image(&self, name: &str, edition: &str, folder: &str, cuda: &str) -> Version {
        let settings = serde_json::json!({
            "format": 1,
            "environment": { "PATH": "/tools", "EDITION": edition, "HOME": "/root" },
            "working_directory": folder,
            "entrypoint": ["echo", "entry"],
            "command": ["point"],
        });
        let description =
            Description { kind: VolumeKind::Image, cuda: cuda.parse().ok(), ..Default::default() };
        let script = format!("{BUSYBOX_TREE}echo '{settings}' >.rigboot-image.json");
        self.publish_volume(name, description, &script)
    }
}
