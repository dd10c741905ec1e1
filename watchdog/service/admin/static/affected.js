// The responses that an incident touched, by client. Their ids are shown on request, since they are private.

import { get, withToken } from "./api.js";
import { h } from "./dom.js";
import { count, moment, words } from "./format.js";
import { badge, table } from "./parts.js";

const MAX_CLIENTS = 50;

export function affectedList({ incident, sentence, clients }, path, memory, refresh) {
  const show = async (client) => {
    const found = await withToken(() => get(`${path}/responses`, { client })).catch((error) => ({ note: error.message }));
    memory.exposed = { client, ...found };
    refresh();
  };
  const worstFirst = clients.toSorted((a, b) => b.wrong - a.wrong || b.exposed - a.exposed).slice(0, MAX_CLIENTS);
  const rows = worstFirst.map(({ client, exposed, bad, audited, wrong }) => [
    client,
    ...[exposed, bad, audited, wrong].map(count),
    h("button", { onclick: () => show(client), "aria-label": `List the responses of ${client}` }, "List"),
  ]);
  const head = ["Client", "Exposed", "Look bad", "Audited", "Shown wrong", "Responses"];
  return [
    h("p", {}, sentence),
    rows.length > 0 && table("Affected clients", head, rows, worstFirst.map(({ client }) => client)),
    h("div", {}, memory.exposed && responseTable(memory.exposed)),
    h("p", { class: "muted" }, h("code", {}, `sglang-watchdog affected ${incident}`), " lists them all."),
  ];
}

function responseTable({ client, responses, note }) {
  if (note) return h("p", { role: "alert" }, note);
  const rows = responses.map(({ at, response_id, request_id, trace_id, verdict, audit, shown_wrong }) => [
    moment(at),
    h("span", { class: "id" }, response_id ?? "–"),
    h("span", { class: "id" }, request_id ?? trace_id ?? "–"),
    words(verdict),
    shown_wrong ? badge("shown wrong", "red") : words(audit ?? "–"),
  ]);
  const head = ["Time", "Response id", "Request or trace id", "Looks", "Audit"];
  return [h("h3", {}, `The first ${count(rows.length)} of ${client}`), table("Exposed responses", head, rows)];
}
