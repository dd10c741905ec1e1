// The compare view: whether a change helped, and what the bad responses have in common.

import { go } from "./address.js";
import { cachedGet } from "./api.js";
import { h, svg } from "./dom.js";
import { count, moment, percent, words } from "./format.js";
import { errorCard, picker, table } from "./parts.js";

const CACHE_SECONDS = 15;
const BY_LABELS = { epoch: "epoch: did a change help?", all: "load and request: all splits" };
const nameOf = ({ id, change, began_at }) => `${id}: ${change} (${moment(began_at)})`;

export async function compare({ status, argument, query, refresh }) {
  const by = argument || "epoch";
  const names = status.engines.map(({ name }) => name);
  const engine = query.engine ?? (status.engines.find(({ quality }) => quality.spiking)?.name ?? names[0]);
  const { epochs, by: dimensions } = await cachedGet("api/epochs", { engine }, 5);
  const options = epochs.toReversed().map((epoch) => [epoch.id, `${nameOf(epoch)}, ${count(epoch.total)} responses`]);
  const choose = (changes) => go("compare", by, { ...query, engine, ...changes });
  const epochPicker = (label, key, blank) => picker(label, [["", blank], ...options], query[key], (value) => choose({ [key]: value }));
  const isSplit = by !== "epoch";
  const pickers = isSplit
    ? [epochPicker("Epoch", "after", "since the last change"), epochPicker("Beside", "before", "no other epoch")]
    : [epochPicker("Before", "before", "before the last change"), epochPicker("After", "after", "since the last change")];
  const { before, after } = query;
  const chosen = isSplit && (!before || before === after) ? { epoch: after } : { before, after };
  const results = await cachedGet("api/compare", { engine, by, ...chosen }, CACHE_SECONDS).then(
    (found) => [found.corruption && h("p", { class: "note red", role: "alert" }, found.corruption), (isSplit ? splitsOf : verdictOf)(found)],
    (error) => errorCard(error, refresh),
  );
  return [
    h("h1", {}, "Compare"),
    h(
      "div",
      { class: "filters wide" },
      names.length > 1 && picker("Engine", names.map((name) => [name, name]), engine, (name) => go("compare", by, { engine: name })),
      picker("By", dimensions.map((each) => [each, BY_LABELS[each] ?? words(each)]), by, (each) => go("compare", each, { ...query, engine })),
      pickers,
    ),
    results,
  ];
}

const conclusion = ({ sentence, warnings }) => [
  h("p", { class: "reason" }, sentence),
  warnings.map((text) => h("p", { class: "note" }, text)),
];

function verdictOf(found) {
  const side = (id) => ["before", "after"].filter((name) => found[name]?.epoch_ids.includes(id)).map((name) => h("strong", {}, ` ${name}`));
  const groups = found.epochs.map((epoch) => ({ ...epoch, label: [nameOf(epoch), side(epoch.id)] }));
  return [conclusion(found), rates("epoch", groups)];
}

function splitsOf({ sides, warnings }) {
  const shared = warnings.filter((text) => !sides.at(-1).warnings.includes(text));
  const side = (found) =>
    h(
      "section",
      { "aria-label": found.label },
      h("h2", {}, found.label),
      conclusion(found),
      found.splits.map(({ title, groups }) => groups.length > 0 && rates(title, groups)),
    );
  return [shared.map((text) => h("p", { class: "note" }, text)), h("div", { class: "sides" }, sides.map(side))];
}

function rates(title, groups) {
  const top = Math.max(...groups.map((group) => (group.total ? group.high : 0)), 0.01);
  const x = (share) => `${2 + (96 * share) / top}%`;
  const interval = ({ rate, low, high }) =>
    svg(
      "svg",
      { class: "interval", "aria-hidden": "true" },
      svg("line", { x1: x(low), x2: x(high), y1: 8, y2: 8 }),
      svg("circle", { cx: x(rate), cy: 8, r: 4 }),
    );
  const rows = groups.map((group) => [
    group.label,
    `${count(group.bad)} of ${count(group.total)}`,
    percent(group.total ? group.rate : null),
    group.total > 0 ? [interval(group), ` ${percent(group.low)} to ${percent(group.high)}`] : "",
  ]);
  return h("div", { class: "card" }, table(`Bad rate by ${title}`, [title, "Bad", "Rate", "95% interval"], rows));
}
