// Volumes, and where their bytes came from.

import { get } from "./api.js";
import { html, table, update } from "./dom.js";
import { scaled, time } from "./format.js";

const TRAFFIC_TITLES = ["From peers", "From the head", "Read twice"];
const trafficCells = ({ traffic }) => [traffic.from_peers_bytes, traffic.from_head_bytes, traffic.read_twice_bytes].map((bytes) => scaled(bytes, "B"));
const audience = (volume) => (volume.owner_only ? "its owner" : volume.public ? "all nodes" : "approved nodes");
const short = (hash) => hash.slice(0, 12);

/** The table on a node's page. */
export const nodeVolumes = (volumes) =>
  table(["Volume", "Mounted", ...TRAFFIC_TITLES], volumes.map((own) => [own.name, own.mounted.map(short).join(", ") || "no", ...trafficCells(own)]));

export function volumesPage() {
  const list = html("section");
  const row = (volume) => [
    volume.name, short(volume.hash), volume.kind, scaled(volume.unpacked_bytes, "B"), volume.cuda ?? "",
    volume.owner ?? "", audience(volume), time(volume.created_ms), String(volume.nodes), ...trafficCells(volume),
  ];
  async function refresh() {
    const volumes = await get("volumes");
    if (!volumes.length) return update(list, html("p", { class: "faint" }, "There is no volume. “rigboot volume create” makes one."));
    update(list, table(["Volume", "Version", "Kind", "Size", "CUDA", "Owner", "For", "Made", "Mounted on", ...TRAFFIC_TITLES], volumes.map(row)),
      html("p", { class: "faint" }, "The traffic adds up since the head started."));
  }
  return { title: "Volumes", elements: [html("h1", {}, "Volumes"), list], refresh, isConcerned: () => false };
}
