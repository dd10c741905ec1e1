// The share of bad responses over time, as bars.

import { h, svg } from "./dom.js";
import { count, day, dayAndMinute, minute, moment, percent } from "./format.js";

export function chart({ since, until, step, points }) {
  const total = points.reduce((sum, point) => sum + point.total, 0);
  const bad = points.reduce((sum, point) => sum + point.bad, 0);
  const highest = Math.max(...points.map((point) => point.bad / point.total), 0);
  const top = [0.05, 0.1, 0.2, 0.5, 1].find((limit) => highest <= limit);
  const across = (seconds) => (100 * seconds) / (until - since + step);
  const bars = points.map((point) => {
    const height = Math.max((100 * point.bad) / point.total / top, 2);
    const place = { x: across(point.at - since + step), y: 100 - height, width: across(step) * 0.8, height };
    const title = svg("title", {}, `${moment(point.at)}: ${point.bad} bad of ${point.total}`);
    return svg("rect", { ...place, x: place.x - across(step) * 0.8, class: point.bad ? "bad" : "good" }, title);
  });
  const summary = total ? `${count(bad)} bad of ${count(total)} responses (${percent(bad / total)})` : "No responses";
  const grid = [0, 50].map((y) => svg("line", { x1: 0, x2: 100, y1: y, y2: y }));
  const frame = { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": summary };
  const label = (text) => h("span", {}, text);
  const end = day(since) === day(until) ? minute : dayAndMinute;
  return h(
    "figure",
    { class: "chart" },
    h("div", { class: "levels", "aria-hidden": "true" }, [top, top / 2, 0].map(percent).map(label)),
    svg("svg", frame, grid, bars),
    h("figcaption", {}, label(end(since)), label(summary), label(end(until))),
  );
}
