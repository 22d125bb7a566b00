import { html, svg } from "./dom.js";
import { scaled, time } from "./format.js";

const WIDTH = 360;
const HEIGHT = 104;
const LEFT = 74;
const TOP = 8;
const BOTTOM = 84;
/** More points than this would run together, and get a line alone. */
const MARKED_POINTS = 60;

/** A point has `at`, a `value` or none, and with a `failure` it is drawn as a cross. */
export function plot(name, unit, points) {
  const valued = points.filter((point) => point.value != null);
  const failures = points.filter((point) => point.failure);
  if (!valued.length && !failures.length) return null;
  const first = points[0].at;
  const last = points.at(-1).at;
  const highest = Math.max(0, ...valued.map((point) => point.value));
  const step = 10 ** Math.floor(Math.log10(highest || 1));
  const top = (Math.floor(highest / step) + 1) * step;
  const x = (point) => (LEFT + (WIDTH - LEFT - 8) * (last > first ? (point.at - first) / (last - first) : 1)).toFixed(1);
  const y = (value) => (BOTTOM - ((BOTTOM - TOP) * Math.max(0, value)) / top).toFixed(1);
  const tip = (point) => svg("title", {}, `${time(point.at)}: ${point.failure ?? scaled(point.value, unit)}`);
  const level = (value) => [
    svg("path", { class: "grid", d: `M${LEFT} ${y(value)}H${WIDTH - 8}` }),
    valued.length > 0 && svg("text", { x: LEFT - 6, y: y(value), dy: 4, "text-anchor": "end" }, scaled(value, unit)),
  ];
  const figures = [
    valued.length > 0 && `last ${scaled(valued.at(-1).value, unit)}, highest ${scaled(highest, unit)}`,
    failures.length > 0 && `✕ ${failures.length} of ${points.length} failed`,
  ];
  const caption = `${name}: ${figures.filter(Boolean).join(", ")}`;
  return html("figure", {}, html("figcaption", {}, caption),
    svg("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": caption },
      [0, top / 2, top].map(level),
      last > first && svg("text", { x: LEFT, y: HEIGHT - 4 }, time(first)),
      svg("text", { x: WIDTH - 8, y: HEIGHT - 4, "text-anchor": "end" }, time(last)),
      svg("polyline", { class: "line", points: valued.map((point) => `${x(point)},${y(point.value)}`).join(" ") }),
      valued.length <= MARKED_POINTS && valued.filter((point) => !point.failure).map((point) => svg("circle", { cx: x(point), cy: y(point.value), r: 3 }, tip(point))),
      failures.map((point) => svg("text", { class: "failure", x: x(point), y: y(point.value ?? 0), dy: 5, "text-anchor": "middle" }, "✕", tip(point)))));
}
