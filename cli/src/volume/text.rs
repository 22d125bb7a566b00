//! Describes volumes for people.

use rigboot_api::{NodeVolume, VolumeDetail, VolumeTraffic, VolumeVersion};
use rigboot_formats::megabytes;

use crate::output::{ago, as_host_list, columns, list, or_dash, table};

fn audience(version: &VolumeVersion) -> String {
    match version {
        VolumeVersion { owner_only: true, .. } => "its owner",
        VolumeVersion { public: true, .. } => "all nodes",
        _ => "approved nodes",
    }
    .into()
}

pub fn describe_all(volumes: &[VolumeVersion]) -> String {
    let row = |volume: &VolumeVersion| {
        [
            volume.name.to_string(),
            volume.hash.short(),
            volume.kind.to_string(),
            megabytes(volume.unpacked_bytes),
            or_dash(volume.cuda),
            or_dash(volume.owner.as_ref()),
            audience(volume),
            ago(volume.created_ms),
            volume.source.clone(),
        ]
    };
    table(
        ["VOLUME", "VERSION", "KIND", "SIZE", "CUDA", "OWNER", "FOR", "MADE", "SOURCE"],
        volumes.iter().map(row),
    )
}

fn fetched(traffic: VolumeTraffic) -> String {
    format!(
        "{} from peers, {} from the head, {} read twice",
        megabytes(traffic.from_peers_bytes),
        megabytes(traffic.from_head_bytes),
        megabytes(traffic.read_twice_bytes)
    )
}

/// Only a running head knows what the nodes do.
pub fn describe(volume: &VolumeDetail, is_from_head: bool) -> String {
    let current = &volume.summary.current;
    let size = format!(
        "{} in {} files, {} compressed",
        megabytes(current.unpacked_bytes),
        current.files,
        megabytes(current.size_bytes)
    );
    let mut facts = vec![
        ("version", current.hash.to_string()),
        ("kind", current.kind.to_string()),
        ("source", current.source.clone()),
        ("size", size),
        ("owner", current.owner.clone().unwrap_or("the operator".into())),
        ("for", audience(current)),
        ("made", ago(current.created_ms)),
    ];
    facts.extend(current.cuda.map(|cuda| ("needs", format!("CUDA {cuda}"))));
    if is_from_head {
        let nodes = Some(as_host_list(&volume.mounted_on)).filter(|nodes| !nodes.is_empty());
        facts.push(("mounted on", nodes.unwrap_or("no node".into())));
        facts.push((
            "fetched",
            format!("{}, since the head started", fetched(volume.summary.traffic)),
        ));
    }
    let facts = columns("  ", facts.into_iter().map(|(name, value)| [name.to_owned(), value]));
    let older = volume.older_versions.iter().map(|version| {
        [
            version.hash.short(),
            megabytes(version.size_bytes),
            ago(version.created_ms),
            version.source.clone(),
        ]
    });
    match columns("  ", older) {
        older if older.is_empty() => format!("{}\n{facts}", current.name),
        older => format!("{}\n{facts}\n\nOlder versions\n{older}", current.name),
    }
}

/// The section of `node show`.
pub fn describe_on_node(volumes: &[NodeVolume]) -> String {
    let row = |volume: &NodeVolume| {
        let mounted = match volume.mounted.as_slice() {
            [] => "not mounted".into(),
            hashes => list(hashes.iter().map(|hash| hash.short())),
        };
        [volume.name.to_string(), mounted, fetched(volume.traffic)]
    };
    columns("  ", volumes.iter().map(row))
}
