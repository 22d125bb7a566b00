//! Builds iPXE from the source package of Debian 13, with Rigboot's script, settings and patches.
//!
//! That suite's package stays on the mirrors and changes only for a security fix, whatever suite an
//! image has. Unstable's newer iPXE may be replaced any day by one that the patches do not fit.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use rigboot_formats::Hash;
use rigboot_formats::image::{
    BIOS_LOADER, BIOS_LOADER_WITH_DRIVERS, IPXE_SOURCE, UEFI_LOADER, UEFI_LOADER_WITH_DRIVERS,
};

use super::profile::Profile;
use crate::build_context::{BuildContext, ScratchDir};
use crate::tool::Tool;

pub const FILES: [&str; 5] =
    [BIOS_LOADER, BIOS_LOADER_WITH_DRIVERS, UEFI_LOADER, UEFI_LOADER_WITH_DRIVERS, IPXE_SOURCE];
const SUITE: &str = "trixie";
const TOOLS: &str = "dpkg-dev,gcc,libc6-dev,liblzma-dev,make";
const CHANGES: [(&str, &str); 4] = [
    ("build.sh", include_str!("build.sh")),
    ("embedded.ipxe", include_str!("embedded.ipxe")),
    ("sha256sum.c", include_str!("sha256sum.c")),
    ("undi.patch", include_str!("undi.patch")),
];
/// mmdebstrap writes a mirror in either of apt's two formats.
const LIST_SOURCES: &str = r#"find "$1/etc/apt" '(' -name '*.list' -o -name '*.sources' ')' -exec \
    sed -i -e '/^deb /{p;s/^deb/deb-src/}' -e 's/^Types:.*/Types: deb deb-src/' {} +"#;
const DOWNLOAD: &str = r#"mkdir "$1/work" && cd "$1/work" && APT_CONFIG="$MMDEBSTRAP_APT_CONFIG" \
    apt-get --quiet -o APT::Sandbox::User=root source --download-only ipxe"#;

pub struct Ipxe {
    /// This folder holds the [`FILES`].
    pub directory: PathBuf,
    /// This is the version of Debian's package.
    pub version: String,
}

impl Ipxe {
    /// `debians_version` is that of the image's own `ipxe` package. A new one is the sign of a fix,
    /// and nothing else makes a build of several minutes worth repeating.
    pub fn obtain(
        profile: &Profile,
        debians_version: Option<&String>,
        context: &BuildContext,
        scratch: &ScratchDir,
    ) -> Result<Self> {
        let key = Hash::of(&serde_json::to_vec(&(CHANGES, SUITE, debians_version))?);
        let builds = context.data.cache().join("ipxe");
        let directory = builds.join(key.short());
        if !directory.exists() {
            let built = build(profile, context, scratch).context("cannot build iPXE")?;
            fs::create_dir_all(&builds)?;
            // A power cut must not leave empty files under the final name.
            nix::unistd::syncfs(fs::File::open(&built)?)?;
            fs::rename(built, &directory)?;
        }
        Ok(Self {
            version: fs::read_to_string(directory.join("version"))?.trim().into(),
            directory,
        })
    }
}

fn build(profile: &Profile, context: &BuildContext, scratch: &ScratchDir) -> Result<PathBuf> {
    context.say("building iPXE, which takes some minutes the first time");
    let root = scratch.join("ipxe");
    // A line for apt names the profile's own suite, and a bare URL suits any.
    let mirrors = (profile.mirrors.iter())
        .filter(|mirror| profile.suite == SUITE || !mirror.contains(char::is_whitespace));
    Tool::contained("mmdebstrap", None)
        .args(["--mode=root", "--variant=essential", "--architectures=amd64", "--format=directory"])
        .arg(format!("--include={TOOLS}"))
        .arg(format!("--setup-hook={LIST_SOURCES}"))
        .arg(format!("--customize-hook={DOWNLOAD}"))
        .args(["--", SUITE])
        .arg(&root)
        .args(mirrors)
        .run()
        .context("the mirror must have Debian 13's compiler, and its source package ipxe")?;
    fs::create_dir(root.join("rigboot"))?;
    for (name, text) in CHANGES {
        fs::write(root.join("rigboot").join(name), text)?;
    }
    context.say("  compiling...");
    Tool::in_root(&root, "sh").arg("/rigboot/build.sh").run()?;
    Ok(root.join("out"))
}
