//! Checks, fetches and applies the plugins that this node calls for.

use std::io::BufReader;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use rigboot_formats::command::output_of;
use rigboot_formats::plugin::{ArchiveMember, Plugin};
use rigboot_formats::{Hash, megabytes};
use rigboot_plugins::Applied;

use crate::head::HeadClient;
use crate::reporter::Reporter;
use crate::{machine, progress, relay};

fn check_fit(plugin: &Plugin, kernel_release: &str, base: Hash, root: &Path) -> Result<()> {
    plugin.info.needs.check(kernel_release, base)?;
    machine::require_memory(plugin.memory_to_unpack())?;
    machine::require_space(root, plugin.info.unpacked_size)
}

pub async fn install(
    plugins: &[&Plugin],
    base: Hash,
    has_driver_packs: bool,
    head: &HeadClient<'_>,
    reporter: &Reporter,
) -> Result<()> {
    let root = Path::new("/");
    let kernel_release = nix::sys::utsname::uname()?.release().to_string_lossy().into_owned();
    let mut applied = Vec::new();
    let peak = machine::MemoryPeak::watch();
    for plugin in plugins {
        let what = format!("plugin {}", plugin.info.name);
        let check = || check_fit(plugin, &kernel_release, base, root);
        // The node's own boot comes before the archives that it keeps for others.
        if check().is_err() {
            relay::cache().clear();
            check().context(what.clone())?;
        }
        let (archive, sources) = head.artifact(&what, plugin.archive).await?;
        let _watch = progress::watch(reporter, format!("unpacking {what}"));
        applied.push(
            rigboot_plugins::apply(BufReader::new(archive), &plugin.info, root)
                .context(what.clone())?,
        );
        reporter.note(format!("{what} verified and in place: {sources}"));
    }
    if !plugins.is_empty() {
        reporter.note(format!("RAM in use peaked at {} while unpacking", megabytes(peak.bytes())));
    }

    if has_driver_packs || module_index_is_stale(&applied, base) {
        output_of(&mut Command::new("/usr/sbin/depmod"))?;
    }
    let is_library = |member: &ArchiveMember| member.path.to_string_lossy().contains(".so");
    if applied.iter().flat_map(|plugin| &plugin.members).any(is_library) {
        output_of(&mut Command::new("/usr/sbin/ldconfig"))?;
    }
    let units = Vec::from_iter(applied.iter().flat_map(|plugin| &plugin.manifest.enable));
    if !units.is_empty() {
        output_of(
            Command::new("/usr/bin/systemctl").args(["--root=/", "enable", "--"]).args(units),
        )
        .context("cannot enable the plugins' units")?;
    }
    Ok(())
}

/// depmod is slow, and needless if the only plugin with modules brought an index that was made on
/// this image.
fn module_index_is_stale(applied: &[Applied], base: Hash) -> bool {
    let has_modules = |plugin: &&Applied| plugin.manifest.info.needs.kernel.is_some();
    match Vec::from_iter(applied.iter().filter(has_modules))[..] {
        [] => false,
        [only] => {
            only.manifest.info.needs.base.is_some_and(|own| own != base)
                || !only.members.iter().any(|member| member.path.ends_with("modules.dep.bin"))
        }
        _ => true,
    }
}

#[cfg(test)]
mod tests {
    use rigboot_formats::Blob;
    use rigboot_formats::plugin::PluginInfo;

    use super::*;

    #[test]
    fn a_plugin_that_does_not_fit_is_refused_with_both_sides() {
        let check = |change: fn(&mut PluginInfo)| {
            let mut plugin =
                Plugin { info: PluginInfo::new("x".parse().unwrap(), "1"), archive: Blob::of(b"") };
            change(&mut plugin.info);
            check_fit(&plugin, "6.12.1", Hash::of(b"base"), Path::new("/"))
                .map_err(|error| error.to_string())
        };
        check(|info| info.needs.kernel = Some("6.12.1".into())).unwrap();
        assert!(
            check(|info| info.needs.kernel = Some("6.1.0".into()))
                .unwrap_err()
                .contains("6.1.0, not 6.12.1")
        );
        assert!(
            check(|info| info.needs.base = Some(Hash::of(b"")))
                .unwrap_err()
                .contains("other packages")
        );
        let error = check(|info| info.unpacked_size = 9_000_000_000_000).unwrap_err();
        assert!(error.starts_with("it needs 9000134.2 MB of RAM, and this node has "), "{error}");
    }
}
