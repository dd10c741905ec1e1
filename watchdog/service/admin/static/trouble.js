// What is wrong now, worst first. The banner, the cards and the tab's title all read it from here.

import { address } from "./address.js";
import { h } from "./dom.js";
import { count, moment, percent, span, words } from "./format.js";
import { badge } from "./parts.js";

const TONES = ["red", "amber", "blue"];
const STATE_TONES = { wedged: "red", down: "red", suspect: "amber", starting: "blue" };
const OUTAGES = ["gave_up", "wedge", "down"];
const FAILURES = { engine_error: "engine errors", failed: "lost", refused: "refused by the watchdog" };
// Failures lead while they go on, unless they are a trickle. The engine's card has them regardless.
const FAILING_FOR = 60;
const FAILING_SHARE = 0.01;
const MAX_IN_BANNER = 6;

const hasFailed = (engine) => STATE_TONES[engine.state] === "red";

function restartOutlook({ restart_in, decision, decision_code, restarting }) {
  if (restarting) return "A restart is under way.";
  if (restart_in != null) return `Restart in ${span(restart_in)}, unless it recovers.`;
  return decision_code === "nothing_wrong" ? "" : decision;
}

export const shareOf = (part, whole) => `${count(part)} of ${count(whole)} (${percent(whole ? part / whole : null)})`;

function spikeFigures({ bad, responses, tool_bad, tool_responses, window }) {
  if (!responses) return `No response has come in the last ${span(window)}.`;
  const tools = tool_bad > 0 && tool_responses < responses ? `; with tools, ${shareOf(tool_bad, tool_responses)}` : "";
  return `${shareOf(bad, responses)} responses were bad in the last ${span(window)}${tools}.`;
}

export function failureFigures({ failed, total, failures, window }) {
  const ways = Object.entries(failures).map(([how, number]) => `${FAILURES[how]}: ${count(number)}`);
  return `${shareOf(failed, total)} requests failed in the last ${span(window)} (${ways.join(", ")}).`;
}

export function pauseSentence({ paused_for, pause_reason }, now) {
  const reason = pause_reason ? ` Reason: ${pause_reason}` : "";
  return `Recovery is paused until ${moment(now + paused_for, false)}, ${span(paused_for)} from now.${reason}`;
}

// Each trouble has a `tone`, a short `label`, a `text`, and perhaps its open `incident`.
export function troublesOf(engine, status) {
  const { state, relay, quality, recovery, integrity, degradation } = engine;
  const open = status.open.filter((incident) => incident.engine === engine.name);
  const found = [];
  const add = (tone, label, text, ...kinds) => {
    const own = open.filter((incident) => kinds.includes(incident.kind));
    found.push({ tone, label, text, incidents: own, incident: own[0] });
  };
  if (state in STATE_TONES) {
    const began = open.filter(({ kind }) => OUTAGES.includes(kind)).map(({ began_at }) => status.now - began_at);
    const lasted = Math.max(...began, engine.stalled_for);
    const text = [lasted >= 1 && `It has lasted ${span(lasted)}.`, hasFailed(engine) && restartOutlook(recovery), engine.reason];
    add(began.length ? "red" : STATE_TONES[state], state, text.filter(Boolean).join(" "), ...OUTAGES);
  }
  if (engine.keeps_clients_waiting) add("red", "engine paused", engine.reason, "paused");
  if (integrity.corruption) add("red", "corruption", integrity.corruption, "corruption");
  if (quality.spiking) add("red", "leak spike", spikeFigures(quality), "leak_spike");
  if (degradation) add("red", "degraded", degradation.summary, "degraded");
  for (const { kind, reason } of open) {
    if (!found.some(({ incidents }) => incidents.some((each) => each.kind === kind))) add("red", words(kind), reason, kind);
  }
  const out = engine.members.filter(hasFailed);
  if (out.length) {
    const others = out.length > 1 ? ` ${count(out.length - 1)} more have failed.` : "";
    add(engine.ready ? "amber" : "red", "engine out", `${out[0].name} behind it is ${out[0].state}. ${out[0].reason}${others}`);
  }
  const paged = engine.members.find((each) => each.incidents.length && !hasFailed(each));
  if (paged) add("amber", "engine in trouble", `${paged.name} behind it has an open incident: ${paged.incidents.map(words).join(", ")}.`);
  if (integrity.warning) add("amber", "unchecked", integrity.warning);
  const { failed, total, last_failed_ago } = relay.requests;
  if (failed && last_failed_ago <= FAILING_FOR && failed >= FAILING_SHARE * total) {
    add("amber", "failing", failureFigures(relay.requests));
  }
  for (const { remedy, in_force, summary } of recovery.remedies) {
    if (in_force) add("amber", "remedy", `In force: ${words(remedy)}. ${summary}`);
  }
  if (recovery.drained) add("amber", "drained", "New requests are refused until `sglang-watchdog undrain`.");
  else if (!engine.ready && !(state in STATE_TONES) && !engine.keeps_clients_waiting) add("amber", "not ready", "It is out of service for now.");
  if (recovery.paused) add("blue", "paused", pauseSentence(recovery, status.now));
  return found.sort((a, b) => TONES.indexOf(a.tone) - TONES.indexOf(b.tone));
}

// An engine that has failed by itself comes before one that only waits for it, or that still serves.
export function worstFirst(status) {
  const rank = (engine) => {
    const [worst] = troublesOf(engine, status);
    if (hasFailed(engine) && !engine.follows_peer) return -1;
    return worst ? TONES.indexOf(worst.tone) : TONES.length;
  };
  return status.engines.toSorted((a, b) => rank(a) - rank(b));
}

export const incidentLink = (incident) =>
  incident && [" ", h("a", { href: address("incidents", incident.id), "data-key": incident.id }, "Incident")];

export function banner(status) {
  const own = [
    status.store.problem && `The store cannot be written: ${status.store.problem}.`,
    ...status.receivers.map(({ name, problem }) => problem && `Paging ${name} fails: ${problem}.`),
  ].filter(Boolean);
  const troubled = worstFirst(status)
    .map((engine) => [engine.name, troublesOf(engine, status)])
    .filter(([, troubles]) => troubles.length);
  const engineLine = ([name, [worst, ...rest]]) =>
    h(
      "li",
      { class: worst.tone, "data-key": name },
      h("strong", {}, name),
      [worst, ...rest].map(({ label, tone }) => [" ", badge(label, tone)]),
      ` ${worst.text}`,
      incidentLink(worst.incident),
    );
  const more = troubled.length - MAX_IN_BANNER;
  const lines = [
    ...troubled.slice(0, MAX_IN_BANNER).map(engineLine),
    ...(more > 0 ? [h("li", { class: "amber" }, h("a", { href: "#/" }, `${more} more in trouble`))] : []),
    ...own.map((text) => h("li", { class: "red" }, h("strong", {}, "The watchdog. "), text)),
  ];
  return lines.length > 0 && h("ul", {}, lines);
}
