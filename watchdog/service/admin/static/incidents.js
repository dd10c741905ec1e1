// The list of incidents, and one of them with its evidence and its report.

import { address } from "./address.js";
import { affectedList } from "./affected.js";
import { cachedGet, get, withToken } from "./api.js";
import { captureTable } from "./captures.js";
import { h } from "./dom.js";
import { count, fullTime, moment, span, words } from "./format.js";
import { badge, facts, stacks } from "./parts.js";
import { shareOf, troublesOf } from "./trouble.js";

const isOpen = (incident) => incident.resolved_at == null;
const lasted = (incident, now) => span((incident.resolved_at ?? now) - incident.began_at);
const stateOf = (incident) => badge(isOpen(incident) ? "open" : "resolved");
const titleOf = ({ kind, engine }) => `${words(kind)} on ${engine}`;

// An incident's own text has the figures with which it opened. These are the current ones.
function latest(incident, status) {
  if (!isOpen(incident)) return incident.resolution;
  const engine = status.engines.find(({ name }) => name === incident.engine);
  const troubles = engine ? troublesOf(engine, status) : [];
  return troubles.find(({ incidents }) => incidents.some(({ id }) => id === incident.id))?.text ?? incident.reason;
}

export function incidentList(all, status) {
  if (!all.length) return h("p", { class: "muted" }, "There has been none.");
  return [...status.open, ...all.filter((each) => !isOpen(each))].map((incident) =>
    h(
      "div",
      { class: "card incident", "data-key": incident.id },
      stateOf(incident),
      " ",
      h("a", { href: address("incidents", incident.id) }, h("strong", {}, titleOf(incident))),
      h("span", { class: "muted" }, ` ${moment(incident.began_at)}, for ${lasted(incident, status.now)}`),
      h("p", {}, latest(incident, status)),
    ),
  );
}

export async function incidents({ status }) {
  const { incidents: all } = await cachedGet("api/incidents", { limit: 200 }, status.recent.length < 30 ? 0 : 10);
  return [h("h1", {}, "Incidents"), incidentList(all, status)];
}

const card = (title, ...children) =>
  h("section", { class: "card", "data-key": title, "aria-label": title }, h("h2", {}, title), children);

export async function incident({ status, argument, memory, refresh }) {
  const path = `api/incidents/${encodeURIComponent(argument)}`;
  const [found, evidence] = await Promise.all([get(path), cachedGet(`${path}/evidence`, {}, 4).catch((error) => ({ error }))]);
  const { id, kind, engine, began_at, resolved_at } = found;
  const exposed = ["corruption", "leak_spike"].includes(kind) && (await cachedGet(`${path}/affected`, {}, 10).catch(() => null));
  const event = ({ at, text }) => h("li", {}, h("time", { title: fullTime(at) }, moment(at)), h("span", {}, text));
  return [
    h("div", { class: "row start" }, h("h1", {}, titleOf(found)), stateOf(found)),
    h(
      "section",
      { class: "card", "aria-label": "Summary" },
      h("p", { class: "reason" }, h("strong", {}, isOpen(found) ? "Now: " : "Ended: "), latest(found, status)),
      h("p", {}, h("strong", {}, "As paged: "), found.summary),
      h("p", {}, h("strong", {}, "Last action: "), found.action),
      isOpen(found) && evidence.next_step && h("p", { class: "steps" }, h("strong", {}, "Next step: "), evidence.next_step),
      facts({
        Id: id,
        "Reason code": found.reason_code,
        Began: fullTime(began_at),
        Lasted: lasted(found, status.now),
        // A corruption's answers look clean, so their share would only reassure.
        "Bad responses in that time": evidence.responses && kind !== "corruption" ? shareOf(evidence.bad, evidence.responses) : null,
      }),
      h(
        "p",
        { class: "links" },
        h("a", { href: `runbook#${kind}` }, "Runbook"),
        kind === "leak_spike" && h("a", { href: address("compare", "all", { engine }) }, "What the bad responses share"),
        found.joined && h("a", { href: address("incidents", found.joined) }, `Same fault as ${found.joined}`),
      ),
    ),
    exposed && card("Who was affected", affectedList(exposed, path, memory, refresh)),
    evidence.error
      ? card("Evidence", h("p", { class: "muted" }, `It cannot be read. ${evidence.error.message}`))
      : [stacksCard(found, evidence), capturesCard(evidence, { engine, since: began_at, until: resolved_at }, memory)],
    card("Timeline", h("ol", { class: "timeline" }, found.timeline.map(event))),
    reportCard(id, memory, refresh),
  ];
}

function stacksCard({ kind }, { samples }) {
  const sample = ({ at, stacks: groups }) => h("div", { "data-key": at }, h("h3", {}, `At ${moment(at)}`), stacks(groups));
  if (samples.length) return card("Stacks by rank", samples.map(sample));
  const why = "None were read. `sglang-watchdog doctor` says whether they can be.";
  return kind === "wedge" && card("Stacks by rank", h("p", { class: "muted" }, why));
}

function capturesCard({ captures, capture_count }, selection, memory) {
  if (!memory.captures?.length) memory.captures = captures; // The rows stay put while more are captured.
  const all = h("a", { href: address("captures", "", selection) }, `All ${count(capture_count)} from that time`);
  return capture_count > 0 && card("Captures", captureTable(memory.captures), h("p", {}, all));
}

function reportCard(id, memory, refresh) {
  const write = async () => {
    memory.report = { note: "Writing the report…" };
    refresh();
    memory.report = await withToken(() => get(`api/reports/${encodeURIComponent(id)}`)).catch((error) => ({ note: error.message }));
    refresh();
  };
  const { markdown, note } = memory.report ?? {};
  return card(
    "Report",
    h("p", { class: "muted" }, "Markdown for an upstream tracker, without prompts. ", h("code", {}, `sglang-watchdog report ${id}`), " writes the same."),
    h("button", { onclick: write }, markdown ? "Write it again" : "Write the report"),
    h("p", { role: "status" }, note),
    markdown && h("pre", { class: "report" }, markdown),
  );
}
