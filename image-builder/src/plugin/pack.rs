//! Writes plugin archives.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rigboot_formats::megabytes;
use rigboot_formats::plugin::{
    Kind, Manifest, Member, Needs, Plugin, PluginInfo, SigningKey, archive,
};

use super::recipe::Part;
use super::survey::Survey;
use crate::SOURCE_DATE_EPOCH;
use crate::exclusions::excludes;
use crate::kernel_module::Module;
use crate::tool;
use crate::workshop::{Scratch, Workshop};

pub type Visit<'a> = dyn FnMut(&Member, &mut dyn Read) -> Result<()> + 'a;
/// Shows each member and its contents, as often as it is called.
pub type Members<'a> = dyn Fn(&mut Visit<'_>) -> Result<()> + 'a;

fn write(
    manifest: Manifest,
    members: &Members<'_>,
    shop: &Workshop,
    scratch: &Scratch,
) -> Result<Plugin> {
    shop.say(format!(
        "packing plugin {} ({})",
        manifest.info.name,
        megabytes(manifest.info.unpacked_size)
    ));
    let path = scratch.join("plugin.tar.zst");
    let mut writer = archive::Writer::new(File::create(&path)?, &manifest)?;
    members(&mut |member, data| {
        writer
            .append(&Member { mtime: member.mtime.min(SOURCE_DATE_EPOCH), ..member.clone() }, data)
    })?;
    writer.finish()?;
    Ok(Plugin { info: manifest.info, archive: shop.artifacts.add_file(&path)? })
}

/// Returns the plugin, and then its parts. A file goes to the first part that claims it.
pub fn in_parts(
    whole: Manifest,
    parts: &[Part],
    members: &Members<'_>,
    survey: &Survey,
    shop: &Workshop,
    scratch: &Scratch,
) -> Result<Vec<Plugin>> {
    let claimant = |path: &Path| {
        parts.iter().position(|part| excludes(&part.paths, path)).map_or(0, |index| index + 1)
    };
    // Directories all stay with the whole, which a node applies first.
    let home =
        |member: &Member| if member.kind == Kind::Directory { 0 } else { claimant(&member.path) };
    for member in &survey.members {
        if let Kind::HardLink { target } = &member.kind {
            ensure!(
                claimant(target) == home(member),
                "{:?} and {target:?} are one file, so no part can take just one",
                member.path
            );
        }
    }
    let manifest_of = |part: &Part| -> Result<Manifest> {
        let name = &whole.info.name;
        Ok(Manifest::from(PluginInfo {
            description: part.description.clone(),
            needs: Needs { base: whole.info.needs.base, ..Needs::default() },
            depends: vec![name.clone()],
            pci: part.pci.0.clone(),
            part_of: Some(name.clone()),
            ..PluginInfo::new(format!("{name}-{}", part.name).parse()?, &whole.info.version)
        }))
    };
    let mut manifests = parts.iter().map(manifest_of).collect::<Result<Vec<_>>>()?;
    manifests.insert(0, whole);
    // Else apt would believe in a library on a node that lacks the part.
    for (package, index) in sole_claimants(members, survey, home)? {
        let moved = Vec::from_iter(
            manifests[0]
                .dpkg
                .installed
                .extract_if(.., |stanza| stanza.starts_with(&format!("Package: {package}\n"))),
        );
        manifests[index].dpkg.installed.extend(moved);
    }
    for member in &survey.members {
        let info = &mut manifests[home(member)].info;
        info.unpacked_size += member.footprint();
        if member.kind != Kind::Directory {
            info.needs.kernel = member.kernel_release().or(info.needs.kernel.take());
        }
        let unsigned = survey.modules.get(&member.path).filter(|module| module.needs_signing);
        info.unsigned_modules.extend(unsigned.map(|module| module.name.clone()));
    }
    let pack = |(index, manifest): (usize, Manifest)| {
        ensure!(
            index == 0 || manifest.info.unpacked_size > 0,
            "no file matches the `paths` of {}",
            manifest.info.name
        );
        let own: &Members<'_> = &|visit| {
            members(&mut |member, data| {
                if home(member) == index { visit(member, data) } else { Ok(()) }
            })
        };
        write(manifest, own, shop, scratch)
    };
    manifests.into_iter().enumerate().map(pack).collect()
}

/// The packages of which just one part takes files, each with that part's number.
fn sole_claimants(
    members: &Members<'_>,
    survey: &Survey,
    home: impl Fn(&Member) -> usize,
) -> Result<Vec<(String, usize)>> {
    let homes =
        survey.members.iter().map(|member| (Path::new("/").join(&member.path), home(member)));
    let (homes, mut found) =
        (BTreeMap::from_iter(homes.filter(|(_, index)| *index > 0)), Vec::new());
    if homes.is_empty() {
        return Ok(found);
    }
    members(&mut |member, data| {
        let file = member.path.strip_prefix("var/lib/dpkg/info").ok().and_then(Path::to_str);
        if let Some(package) = file.and_then(|file| file.strip_suffix(".list")?.split(':').next()) {
            let list = std::io::read_to_string(data).unwrap_or_default();
            let parts =
                BTreeSet::from_iter(list.lines().filter_map(|path| homes.get(Path::new(path))));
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

pub fn try_key(signing: &SigningKey, shop: &Workshop) -> Result<()> {
    tool::require(&[("openssl", "openssl")])?;
    Module::read(&b"trial"[..])?.sign(Path::new("trial.ko"), signing, &shop.scratch()?).map(drop)
}

/// Signs outside the container and after the cache, so the key reaches neither.
pub fn sign(plugin: Plugin, signing: &SigningKey, shop: &Workshop) -> Result<Plugin> {
    if plugin.info.unsigned_modules.is_empty() {
        return Ok(plugin);
    }
    shop.say(format!("signing {}", plugin.info.unsigned_modules.join(", ")));
    let (scratch, mut signed, mut size) = (shop.scratch()?, BTreeMap::new(), 0);
    let open = || shop.artifacts.open(plugin.archive).map(BufReader::new);
    let mut manifest = archive::read(open()?, |mut member, data| {
        if let Some(module) = Module::is_one(&member)
            .then(|| Module::read(data))
            .transpose()?
            .filter(Module::needs_signing)
        {
            let bytes = module.sign(&member.path, signing, &scratch)?;
            member.kind = Kind::File { size: bytes.len() as u64 };
            signed.insert(member.path.clone(), (member.clone(), bytes));
        }
        size += member.footprint();
        Ok(())
    })?;
    (manifest.info.unsigned_modules, manifest.info.unpacked_size) = (Vec::new(), size);
    let members: &Members<'_> = &|visit| {
        let each = |member: Member, data: &mut dyn Read| match signed.get(&member.path) {
            Some((member, bytes)) => visit(member, &mut &bytes[..]),
            None => visit(&member, data),
        };
        archive::read(open()?, each).map(drop)
    };
    write(manifest, members, shop, &scratch).with_context(|| format!("plugin {}", plugin.info.name))
}
