//! Fingerprints the builder's code, so that no cached result outlives the logic that made it.

use std::hash::{DefaultHasher, Hasher};

fn main() -> std::io::Result<()> {
    let mut hasher = DefaultHasher::new();
    for directory in ["src", "../libs/formats/src", "../libs/plugins/src"] {
        println!("cargo::rerun-if-changed={directory}");
        for entry in walkdir::WalkDir::new(directory).sort_by_file_name() {
            let entry = entry?;
            if entry.file_type().is_file() {
                hasher.write(&std::fs::read(entry.path())?);
            }
        }
    }
    println!("cargo::rustc-env=BUILDER_FINGERPRINT={:016x}", hasher.finish());
    Ok(())
}
