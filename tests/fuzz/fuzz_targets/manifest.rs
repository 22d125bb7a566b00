#![no_main]

use rigboot_formats::plugin::{PluginManifest, checked_path, each_member};
use rigboot_formats::release::Release;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(manifest) = serde_json::from_slice::<PluginManifest>(bytes) {
        let written = serde_json::to_vec(&manifest).unwrap();
        assert_eq!(serde_json::from_slice::<PluginManifest>(&written).unwrap(), manifest);
    }
    if let Ok(release) = serde_json::from_slice::<Release>(bytes) {
        release.select(&Default::default(), &[]);
        let _ = Release::assemble(release.image, release.plugins);
    }
    let _ = each_member(bytes, None, |member, _| {
        assert_eq!(checked_path(&member.path).unwrap(), member.path);
        Ok(())
    });
});
