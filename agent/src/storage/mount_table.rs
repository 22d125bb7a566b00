//! The kernel's list of mounts. Reading it never waits for a file server.

use std::path::{Path, PathBuf};

use anyhow::Result;

#[derive(Debug, PartialEq)]
pub struct Mounted {
    /// This has the form `MAJOR:MINOR`.
    pub device: String,
    pub point: PathBuf,
    pub kind: String,
    /// This is the address of an NFS mount's server.
    pub server: Option<String>,
}

impl Mounted {
    pub fn is_nfs(&self) -> bool {
        matches!(self.kind.as_str(), "nfs" | "nfs4")
    }

    fn parse(line: &str) -> Option<Self> {
        let (mount, file_system) = line.split_once(" - ")?;
        let [_, _, device, _, point, ..] = Vec::from_iter(mount.split(' '))[..] else {
            return None;
        };
        let [kind, _, options] = Vec::from_iter(file_system.split(' '))[..] else { return None };
        Some(Self {
            device: device.into(),
            point: point.replace("\\040", " ").replace("\\134", "\\").into(),
            kind: kind.into(),
            server: options.split(',').find_map(|one| one.strip_prefix("addr=")).map(String::from),
        })
    }
}

pub fn read() -> Result<Vec<Mounted>> {
    let table = std::fs::read("/proc/self/mountinfo")?;
    Ok(String::from_utf8_lossy(&table).lines().filter_map(Mounted::parse).collect())
}

/// Returns the uppermost mount on this very folder.
pub fn at(point: &Path) -> Result<Option<Mounted>> {
    Ok(read()?.into_iter().rfind(|mount| mount.point == point))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_gives_the_servers_address_and_not_the_nodes() {
        let line =
            r"9 1 0:53 / /my\040data rw shared:7 - nfs4 a:/b rw,clientaddr=10.0.0.9,addr=10.0.0.1";
        let mounted = Mounted::parse(line).unwrap();
        assert!(mounted.is_nfs() && mounted.point == Path::new("/my data"));
        assert_eq!((&*mounted.device, mounted.server.as_deref()), ("0:53", Some("10.0.0.1")));
        assert_eq!(Mounted::parse("9 1 - nfs4"), None);
    }
}
