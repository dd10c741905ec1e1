// The bad responses that were kept, and one of them with its markup highlighted.

import { address, go } from "./address.js";
import { cachedGet, get } from "./api.js";
import { h } from "./dom.js";
import { count, fullTime, moment, words } from "./format.js";
import { badge, facts, picker, table } from "./parts.js";

const PAGE_SIZE = 50;

export function captureTable(found) {
  const rows = found.map(({ id, at, engine, verdict, cause }) => [
    h("a", { href: address("captures", id) }, id),
    [badge(verdict), " ", words(cause)],
    moment(at),
    engine,
  ]);
  return table("Captures", ["Capture", "Verdict", "Time", "Engine"], rows, found.map(({ id }) => id));
}

// `since` and `until` choose a period. `from` is the time of a page's first row within it.
export async function captures({ status, query, memory, refresh }) {
  const { from, find, ...filters } = query;
  // A page is read once, so that its rows stay put. Later refreshes only count what has come since.
  if (!memory.page?.captures.length) {
    memory.page = await get("api/captures", find ? { reference: find } : { ...filters, until: from ?? filters.until, limit: PAGE_SIZE });
  }
  const { page } = memory;
  const since = page.captures[0]?.at + 1e-6;
  const newer = since && !find ? (await get("api/captures", { ...filters, since, limit: 1 })).total : 0;
  const filter = (label, key, values, resets) =>
    picker(label, [["", "any"], ...values.map((value) => [value, key === "engine" ? value : words(value)])], filters[key], (value) =>
      go("captures", "", { ...filters, ...resets, [key]: value }),
    );
  const showNewest = () => (from ? go("captures", "", filters) : ((memory.page = null), refresh()));
  const period = [filters.since && `from ${moment(filters.since)}`, filters.until && `until ${moment(filters.until)}`].filter(Boolean);
  const narrowed = Object.keys(query).length > 0;
  return [
    h("h1", {}, "Captures"),
    h(
      "div",
      { class: "filters" },
      filter("Engine", "engine", status.engines.map(({ name }) => name)),
      filter("Verdict", "verdict", Object.keys(page.verdicts), { cause: null }),
      filter("Cause", "cause", Object.keys(page.causes)),
      searchForm(find),
    ),
    h(
      "div",
      { class: "row pager" },
      h("span", { class: "muted" }, [`${count(page.captures.length)} of ${count(page.total + (from ? newer : 0))}`, ...period].join(", ")),
      h("span", {}, narrowed && h("a", { href: "#/captures" }, "Clear")),
      h("button", { onclick: showNewest, disabled: !newer }, `${count(newer)} newer`),
    ),
    h("section", { class: "card" }, page.captures.length ? captureTable(page.captures) : nothingFound(find, narrowed)),
    page.older != null && h("a", { href: address("captures", "", { ...filters, from: page.older }) }, "Older captures"),
  ];
}

function nothingFound(find, narrowed) {
  if (find) return "No capture has that id. Only bad responses are kept, and they expire.";
  return narrowed ? "No capture matches." : "No bad response is kept.";
}

function searchForm(find) {
  const onsubmit = (event) => (event.preventDefault(), go("captures", "", { find: event.target.elements.find.value.trim() }));
  const field = h("input", { name: "find", type: "search", value: find, maxlength: 256 });
  return h("form", { role: "search", onsubmit, "data-key": "search" }, h("label", {}, "Response, request or trace id", field), h("button", {}, "Find"));
}

export async function capture({ argument }) {
  const found = await cachedGet(`api/captures/${encodeURIComponent(argument)}`, {}, 10);
  const { response } = found;
  const piece = ({ kind, text }) => (kind === "text" ? text : h("mark", { class: kind }, text));
  const finding = ({ verdict, cause, field, offset, detail, advice }) =>
    h("p", {}, badge(verdict), h("strong", {}, ` ${words(cause)} `), `in ${field} at ${offset}`, detail && ` (${detail})`, `. ${advice}`);
  return [
    h("h1", {}, found.id),
    h(
      "section",
      { class: "card" },
      found.findings.map(finding),
      found.history_leaked && h("p", { class: "note" }, "The request's own history holds leaked markup."),
      facts({
        Time: fullTime(response.at),
        Engine: response.engine,
        "Response id": found.references.response_ids.join(", ") || null,
        "Request id": found.references.request_ids.join(", ") || null,
        "Trace id": found.references.trace_ids.join(", ") || null,
        Concurrency: response.concurrency,
        Round: response.rounds,
        Tools: response.tools,
        "Prompt tokens": response.prompt_tokens,
        "Cached tokens": response.cached_tokens,
        ...found.sampling,
      }),
    ),
    found.texts.map(({ label, pieces }) =>
      h("section", { class: "card" }, h("h2", {}, label), h("pre", { class: "output" }, pieces.map(piece))),
    ),
    found.has_text
      ? h("p", { class: "muted" }, h("mark", { class: "markup" }, "Markup"), " ", h("mark", { class: "decay" }, "Degeneration"))
      : h("p", { class: "muted" }, "No text is kept (captures.keep_text)."),
    found.shape && shapeCard(found),
    h("p", { class: "muted" }, replayHint(found)),
  ];
}

function shapeCard({ shape, tools }) {
  const sizes = (parts) => parts.map(({ kind, size }) => `${words(kind)} ${count(size)}`).join(", ");
  const rows = shape.messages.map(({ role, parts }) => [words(role), sizes(parts)]);
  const total = rows.length + shape.left_out;
  const summary = `${count(total)} message${total === 1 ? "" : "s"}${shape.left_out ? `, ${count(rows.length)} of them listed` : ""}`;
  return h(
    "section",
    { class: "card" },
    h("h2", {}, `request of ${count(shape.size)} bytes`),
    rows.length > 0 && h("details", { "data-key": "shape" }, h("summary", {}, summary), table("Messages", ["Role", "Parts, in bytes"], rows)),
    tools && h("details", { "data-key": "tools" }, h("summary", {}, "Tools"), h("pre", {}, tools)),
  );
}

function replayHint({ id, held, has_request }) {
  const command = h("code", {}, `sglang-watchdog replay ${id}`);
  if (has_request) return ["To send it again: ", command];
  if (!held) return "Its request was not kept, so it cannot be sent again.";
  return ["Its prompt is not on disk. To send it again while it is among the last in the watchdog's memory: ", command];
}
