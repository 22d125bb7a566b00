//! NVIDIA's module, firmware and libraries work together only at one and the same version.

use std::path::Path;

use anyhow::{Result, bail};

/// The first two driver versions that have been seen, each with the first component that had it.
#[derive(Clone, Default)]
pub struct DriverVersions(Vec<(String, String)>);

/// A driver version looks like 550.163.01. A library with a version of its own, such as 1.1.2, is
/// not part of the driver.
fn is_driver_version(text: &str) -> bool {
    text.find('.') == Some(3) && text.bytes().all(|byte| byte == b'.' || byte.is_ascii_digit())
}

fn version_in(path: &Path) -> Option<&str> {
    let version = match path.strip_prefix("usr/lib/firmware/nvidia") {
        Ok(below) => below.iter().next()?.to_str()?,
        Err(_) => {
            let (library, version) = path.file_name()?.to_str()?.split_once(".so.")?;
            (library == "libcuda" || library.starts_with("libnvidia-")).then_some(version)?
        }
    };
    Some(version)
}

impl DriverVersions {
    fn add(&mut self, version: &str, what: impl FnOnce() -> String) {
        let is_new = self.0.len() < 2 && self.0.iter().all(|(known, _)| known != version);
        if is_new && is_driver_version(version) {
            self.0.push((version.into(), what()));
        }
    }

    pub fn add_file(&mut self, path: &Path) {
        self.add(version_in(path).unwrap_or_default(), || format!("/{}", path.display()));
    }

    pub fn add_module(&mut self, name: &str, version: &str) {
        if name.starts_with("nvidia") {
            self.add(version, || format!("module {name}"));
        }
    }

    /// Only these services' files do not carry the version in their names.
    pub fn add_package(&mut self, name: &str, version: &str) {
        if name.starts_with("nvidia-fabricmanager") || name.starts_with("nvidia-imex") {
            self.add(version.split('-').next().unwrap_or_default(), || format!("package {name}"));
        }
    }

    pub fn extend(&mut self, other: &Self) {
        other.0.iter().for_each(|(version, what)| self.add(version, || what.clone()));
    }

    pub fn check(&self) -> Result<()> {
        if let [(version, part), (other_version, other), ..] = &self.0[..] {
            bail!(
                "NVIDIA's driver needs all its parts at one version, but {part} is {version} and {other} is {other_version}"
            );
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mixed_versions_are_refused_naming_both() {
        let mut versions = DriverVersions::default();
        versions.add_module("nvidia_uvm", "580.126.09");
        for path in [
            "usr/lib/libcuda.so.580.126.09",
            "usr/lib/libcuda.so.1",
            "usr/lib/libnvidia-egl-gbm.so.1.1.2",
            "usr/lib/firmware/nvidia/tu102/x",
        ] {
            versions.add_file(Path::new(path));
        }
        versions.check().unwrap();
        let refusal = |add: fn(&mut DriverVersions)| {
            let mut versions = versions.clone();
            add(&mut versions);
            versions.check().unwrap_err().to_string()
        };
        assert!(
            refusal(|versions| versions.add_package("nvidia-fabricmanager", "590.48.01-1"))
                .ends_with(
                    "module nvidia_uvm is 580.126.09 and package nvidia-fabricmanager is 590.48.01"
                )
        );
        assert!(
            refusal(
                |versions| versions.add_file(Path::new("usr/lib/firmware/nvidia/390.25/gsp.bin"))
            )
            .ends_with("gsp.bin is 390.25")
        );
    }
}
