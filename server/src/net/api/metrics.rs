//! Prometheus's text format, written straight from the status cache. A metrics library's registry
//! would hold a second copy of every GPU's labels.

use std::collections::{BTreeMap, HashSet};
use std::fmt::{Display, Write};
use std::sync::Arc;

use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use rigboot_api::{NodeState, RolloutState, VolumeSummary, paths};

use crate::clock::Now;
use crate::net::http::HttpError;
use crate::state::faults::{FaultKind, HeadFaults};
use crate::state::links::Links;
use crate::state::live_config::LiveConfig;
use crate::state::volumes::Volumes;
use crate::status::cache::StatusCache;
use crate::status::cached_node::{CachedGpu, CachedNode};
use crate::store::{Store, event_log, rollouts};

#[derive(Default)]
struct Exposition(String);

impl Exposition {
    /// Each sample is its labels and its value. Prometheus rejects a series that comes twice, so
    /// only the first sample with the same labels is written.
    fn family<V: Display>(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (String, V)>,
    ) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let _ = writeln!(self.0, "# HELP rigboot_{name} {help}\n# TYPE rigboot_{name} {kind}");
        let mut written = HashSet::new();
        for (labels, value) in samples {
            if written.contains(&labels) {
                continue;
            }
            let _ = match labels.is_empty() {
                true => writeln!(self.0, "rigboot_{name} {value}"),
                false => writeln!(self.0, "rigboot_{name}{{{labels}}} {value}"),
            };
            written.insert(labels);
        }
    }
}

fn node_labels(entry: &CachedNode) -> String {
    format!(r#"node="{}",group="{}""#, entry.name, entry.group)
}

/// The node reports the address itself, so it is escaped.
fn device_labels(entry: &CachedNode, address: &str) -> String {
    format!(
        r#"{},device="{}""#,
        node_labels(entry),
        address.replace('\\', r"\\").replace('"', r#"\""#)
    )
}

/// The fleet, for Prometheus.
#[utoipa::path(get, path = paths::METRICS, operation_id = "scrape_metrics", responses((status = OK, body = String)))]
pub async fn scrape(
    State(config): State<Arc<LiveConfig>>,
    State(store): State<Store>,
    State(status): State<Arc<StatusCache>>,
    State(links): State<Arc<Links>>,
    State(volumes): State<Arc<Volumes>>,
    State(faults): State<Arc<HeadFaults>>,
) -> Result<impl IntoResponse, HttpError> {
    status.refresh(Now::read()).await?;
    let (events, rollouts) =
        store.run(|database| Ok((event_log::last_id(database)?, rollouts::all(database)?))).await?;
    let entries = status.all();
    let mut text = Exposition::default();
    let alone = |value: u64| [(String::new(), value)];
    text.family("events_total", "Events in the event log.", alone(events));
    text.family(
        "config_faulty",
        "1 while the configuration on disk is refused.",
        alone(config.fault().is_some().into()),
    );
    let kinds = FaultKind::ALL
        .map(|kind| (format!(r#"kind="{}""#, kind.name()), u8::from(faults.has(kind))));
    text.family("head_fault", "1 while the head has a fault of this kind.", kinds);
    let last = rollouts.first().map(|(_, record)| record.state);
    let states = RolloutState::ALL
        .iter()
        .map(|&state| (format!(r#"state="{}""#, state.name()), u8::from(last == Some(state))));
    text.family("rollout_state", "1 for the state of the last rollout.", states);

    let mut counts = BTreeMap::new();
    for group in config.get().nodes.group_names() {
        counts.extend(NodeState::ALL.iter().map(|&state| ((group.clone(), state), 0)));
    }
    entries
        .iter()
        .for_each(|entry| *counts.entry((entry.group.clone(), entry.state)).or_default() += 1_u64);
    let counts = counts.into_iter().map(|((group, state), count)| {
        (format!(r#"group="{group}",state="{}""#, state.name()), count)
    });
    text.family("nodes", "Nodes by group and state.", counts);

    let states = entries
        .iter()
        .map(|entry| (format!(r#"{},state="{}""#, node_labels(entry), entry.state.name()), 1));
    text.family("node_state", "1 for the node's state.", states);
    let mut of_nodes = |name, help, value: fn(&CachedNode) -> Option<u64>| {
        text.family(
            name,
            help,
            entries.iter().filter_map(|entry| Some((node_labels(entry), value(entry)?))),
        );
    };
    of_nodes("node_release", "The release of the node's boot.", |entry| {
        entry.release.map(u64::from)
    });
    of_nodes("node_stale", "1 if the node needs an apply or a reboot.", |entry| {
        Some(entry.stale.is_some().into())
    });
    of_nodes(
        "node_fault_drained",
        "1 if a GPU fault or the site's check drains the node.",
        |entry| entry.online.then_some(entry.drain.is_some().into()),
    );
    of_nodes("node_gpus_quarantined", "Its cards that are quarantined.", |entry| {
        entry.online.then_some(entry.quarantined_gpus)
    });
    of_nodes("node_crash_looping", "1 if a worker of the node is.", |entry| {
        entry.online.then_some(entry.crash_looping.into())
    });
    of_nodes("node_worker_restarts_total", "Restarts of its workers in this boot.", |entry| {
        entry.online.then_some(entry.worker_restarts)
    });

    let online = || entries.iter().filter(|entry| entry.online);
    let mut of_gpus = |name, help, value: fn(&CachedGpu) -> Option<f64>| {
        let gpus = online().flat_map(|entry| entry.gpus.iter().map(move |gpu| (entry, gpu)));
        text.family(
            name,
            help,
            gpus.filter_map(|(entry, gpu)| {
                Some((
                    format!(r#"{},model="{}""#, device_labels(entry, &gpu.address), gpu.model),
                    value(gpu)?,
                ))
            }),
        );
    };
    of_gpus("gpu_passed", "1 if the GPU passed its last proof.", |gpu| {
        gpu.passed.map(|passed| u8::from(passed).into())
    });
    of_gpus("gpu_operations_per_second", "The rate that the GPU proved.", |gpu| gpu.rate);
    of_gpus("gpu_unrated", "1 if the GPU is correct, and nothing judges its speed.", |gpu| {
        gpu.passed.map(|_| u8::from(gpu.unrated).into())
    });
    of_gpus("gpu_operations_per_watt", "That rate over its power under load.", |gpu| gpu.per_watt);

    let readings =
        Vec::from_iter(online().filter_map(|entry| Some((entry, links.readings(entry.mac)?.1))));
    let all = || {
        readings.iter().flat_map(|(entry, own)| {
            own.iter().map(|reading| (device_labels(entry, &reading.device), reading))
        })
    };
    text.family(
        "device_temperature_celsius",
        "As the node reports it.",
        all().filter_map(|(labels, own)| Some((labels, own.celsius?))),
    );
    text.family(
        "device_power_watts",
        "As the node reports it.",
        all().filter_map(|(labels, own)| Some((labels, own.watts?))),
    );
    // A damaged record shows in `volume list`, and must not hide the fleet's metrics.
    add_volumes(&mut text, &super::volumes::summaries(&volumes).unwrap_or_default());
    Ok(([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text.0))
}

fn add_volumes(text: &mut Exposition, volumes: &[VolumeSummary]) {
    let label = |volume: &VolumeSummary| format!(r#"volume="{}""#, volume.current.name);
    let fetched = volumes.iter().flat_map(|volume| {
        [("head", volume.traffic.from_head_bytes), ("peers", volume.traffic.from_peers_bytes)]
            .map(|(source, bytes)| (format!(r#"{},source="{source}""#, label(volume)), bytes))
    });
    text.family("volume_fetched_bytes_total", "Bytes that nodes have fetched.", fetched);
    text.family(
        "volume_read_twice_bytes_total",
        "Fetched bytes that the same node had fetched before.",
        volumes.iter().map(|volume| (label(volume), volume.traffic.read_twice_bytes)),
    );
    text.family(
        "volume_nodes",
        "Nodes that have the volume mounted.",
        volumes.iter().map(|volume| (label(volume), volume.nodes)),
    );
}
