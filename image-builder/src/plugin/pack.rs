//! Writes plugin archives.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rigboot_formats::megabytes;
use rigboot_formats::plugin::{
    ArchiveMember, MemberKind, Needs, Plugin, PluginInfo, PluginManifest, SigningKey, archive,
};

use super::recipe::Part;
use super::scan::ContentScan;
use crate::SOURCE_DATE_EPOCH;
use crate::build_context::{BuildContext, ScratchDir};
use crate::bytecode;
use crate::exclusions::excludes;
use crate::kernel_module::KernelModule;
use crate::tool;

pub type Visit<'a> = dyn FnMut(&ArchiveMember, &mut dyn Read) -> Result<()> + 'a;
/// A function that passes each member and its contents to a visitor. It can be called many times.
pub type Members<'a> = dyn Fn(&mut Visit<'_>) -> Result<()> + 'a;

fn write(
    manifest: PluginManifest,
    members: &Members<'_>,
    context: &BuildContext,
    scratch: &ScratchDir,
) -> Result<Plugin> {
    context.say(format!(
        "packing plugin {} ({})",
        manifest.info.name,
        megabytes(manifest.info.unpacked_size)
    ));
    let path = scratch.join("plugin.tar.zst");
    let mut writer = archive::Writer::new(File::create(&path)?, &manifest)?;
    members(&mut |member, data| {
        writer.append(
            &ArchiveMember { mtime: member.mtime.min(SOURCE_DATE_EPOCH), ..member.clone() },
            data,
        )
    })?;
    writer.finish()?;
    Ok(Plugin { info: manifest.info, archive: context.artifacts.add_file(&path)? })
}

/// Returns the plugin, and then its parts. A file goes to the first part that claims it.
pub fn in_parts(
    whole: PluginManifest,
    parts: &[Part],
    members: &Members<'_>,
    scan: &ContentScan,
    context: &BuildContext,
    scratch: &ScratchDir,
) -> Result<Vec<Plugin>> {
    let part_of_path = |path: &Path| {
        parts.iter().position(|part| excludes(&part.paths, path)).map_or(0, |index| index + 1)
    };
    // All directories stay with the main plugin, which a node applies first.
    let part_of_member = |member: &ArchiveMember| {
        if member.kind == MemberKind::Directory { 0 } else { part_of_path(&member.path) }
    };
    for member in &scan.members {
        if let MemberKind::HardLink { target } = &member.kind {
            ensure!(
                part_of_path(target) == part_of_member(member),
                "{:?} and {target:?} are one file, so no part can take just one",
                member.path
            );
        }
    }
    let manifest_of = |part: &Part| -> Result<PluginManifest> {
        let name = &whole.info.name;
        let info = PluginInfo {
            description: part.description.clone(),
            needs: Needs { base: whole.info.needs.base, ..Needs::default() },
            depends: vec![name.clone()],
            pci: part.pci.0.clone(),
            part_of: Some(name.clone()),
            ..PluginInfo::new(format!("{name}-{}", part.name).parse()?, &whole.info.version)
        };
        Ok(PluginManifest { uses: whole.uses.clone(), ..info.into() })
    };
    let mut manifests = parts.iter().map(manifest_of).collect::<Result<Vec<_>>>()?;
    manifests.insert(0, whole);
    // A package's dpkg record moves with its files. Otherwise apt would count a library as
    // installed on a node that lacks the part.
    for (package, index) in packages_in_one_part(members, scan, part_of_member)? {
        let moved = Vec::from_iter(
            manifests[0]
                .dpkg
                .installed
                .extract_if(.., |stanza| stanza.starts_with(&format!("Package: {package}\n"))),
        );
        manifests[index].dpkg.installed.extend(moved);
    }
    for member in &scan.members {
        let info = &mut manifests[part_of_member(member)].info;
        info.unpacked_size += member.footprint();
        if member.kind != MemberKind::Directory {
            info.needs.kernel = member.kernel_release().or(info.needs.kernel.take());
        }
        let unsigned = scan.modules.get(&member.path).filter(|module| module.needs_signing);
        info.unsigned_modules.extend(unsigned.map(|module| module.name.clone()));
    }
    let headers = bytecode::headers_for(&scan.members, members)?;
    let pack = |(index, manifest): (usize, PluginManifest)| {
        ensure!(
            index == 0 || manifest.info.unpacked_size > 0,
            "no file matches the `paths` of {}",
            manifest.info.name
        );
        let own: &Members<'_> = &|visit| {
            members(&mut |member, data| match headers.get(&member.path) {
                _ if part_of_member(member) != index => Ok(()),
                Some(header) => visit(member, &mut header.replace_in(data)?),
                None => visit(member, data),
            })
        };
        write(manifest, own, context, scratch)
    };
    let is_wanted = |(index, manifest): &(usize, PluginManifest)| {
        *index == 0 || !parts[index - 1].optional || manifest.info.unpacked_size > 0
    };
    manifests.into_iter().enumerate().filter(is_wanted).map(pack).collect()
}

/// The packages of which just one part takes files, each with that part's number.
fn packages_in_one_part(
    members: &Members<'_>,
    scan: &ContentScan,
    part_of_member: impl Fn(&ArchiveMember) -> usize,
) -> Result<Vec<(String, usize)>> {
    let parts_by_path = scan
        .members
        .iter()
        .map(|member| (Path::new("/").join(&member.path), part_of_member(member)));
    let parts_by_path = BTreeMap::from_iter(parts_by_path.filter(|(_, index)| *index > 0));
    let mut found = Vec::new();
    if parts_by_path.is_empty() {
        return Ok(found);
    }
    members(&mut |member, data| {
        let file = member.path.strip_prefix("var/lib/dpkg/info").ok().and_then(Path::to_str);
        if let Some(package) = file.and_then(|file| file.strip_suffix(".list")?.split(':').next()) {
            let list = std::io::read_to_string(data).unwrap_or_default();
            let parts = BTreeSet::from_iter(
                list.lines().filter_map(|path| parts_by_path.get(Path::new(path))),
            );
            found.extend(
                parts
                    .first()
                    .filter(|_| parts.len() == 1)
                    .map(|index| (package.to_owned(), **index)),
            );
        }
        Ok(())
    })?;
    Ok(found)
}

pub fn try_key(signing: &SigningKey) -> Result<()> {
    tool::require(&[("openssl", "openssl")])?;
    let scratch = ScratchDir::temporary()?;
    KernelModule::read(&b"trial"[..], &scratch.join(""))?
        .sign(Path::new("trial.ko"), signing, &scratch)
        .map(drop)
}

/// Signs outside the container and after the cache, so the key reaches neither.
pub fn sign(plugin: Plugin, signing: &SigningKey, context: &BuildContext) -> Result<Plugin> {
    if plugin.info.unsigned_modules.is_empty() {
        return Ok(plugin);
    }
    context.say(format!("signing {}", plugin.info.unsigned_modules.join(", ")));
    let scratch = context.scratch()?;
    let mut signed = BTreeMap::new();
    let mut size = 0;
    let open = || context.artifacts.open(plugin.archive).map(BufReader::new);
    let mut manifest = archive::read(open()?, |mut member, data| {
        if let Some(module) = KernelModule::is_module(&member)
            .then(|| KernelModule::read(data, &context.data.cache()))
            .transpose()?
            .filter(KernelModule::needs_signing)
        {
            let bytes = module.sign(&member.path, signing, &scratch)?;
            member.kind = MemberKind::File { size: bytes.len() as u64 };
            signed.insert(member.path.clone(), (member.clone(), bytes));
        }
        size += member.footprint();
        Ok(())
    })?;
    manifest.info.unsigned_modules = Vec::new();
    manifest.info.unpacked_size = size;
    let members: &Members<'_> = &|visit| {
        let each = |member: ArchiveMember, data: &mut dyn Read| match signed.get(&member.path) {
            Some((member, bytes)) => visit(member, &mut &bytes[..]),
            None => visit(&member, data),
        };
        archive::read(open()?, each).map(drop)
    };
    write(manifest, members, context, &scratch)
        .with_context(|| format!("plugin {}", plugin.info.name))
}
