// Each engine and rank, its bad rate, the controls, and the incidents.

import { address, go } from "./address.js";
import { cachedGet } from "./api.js";
import { chart } from "./chart.js";
import { h } from "./dom.js";
import { count, span, words } from "./format.js";
import { incidentList } from "./incidents.js";
import { badge, choices, facts, stacks, table } from "./parts.js";
import { pauseButton } from "./pause.js";
import { failureFigures, incidentLink, shareOf, troublesOf, worstFirst } from "./trouble.js";

const SPANS = { "5 min": 300, "1 h": 3600, "24 h": 86400 };
const RECENT_INCIDENTS = 5;
const SHOWN_MEMBERS = 20;

export async function overview({ status, query, refresh }) {
  if (status.worker) {
    const lines = [status.worker.summary, "The engine's state and its incidents are on the head's status page."];
    return [h("h1", {}, "Worker"), h("section", { class: "card" }, lines.map((line) => h("p", {}, line)))];
  }
  const chosenSpan = Object.values(SPANS).find((each) => each === Number(query.span)) ?? 300;
  const card = async (engine) => {
    const series = await cachedGet("api/rates", { engine: engine.name, span: chosenSpan }, chosenSpan / 300).catch(() => null);
    return engineCard(engine, status, refresh, history(engine, series, chosenSpan));
  };
  return [
    h("h1", { class: "unseen" }, "Overview"),
    await Promise.all(worstFirst(status).map(card)),
    h("h2", {}, "Latest incidents"),
    incidentList(status.recent.slice(0, RECENT_INCIDENTS), status),
  ];
}

function engineCard(engine, status, refresh, history) {
  const { relay, quality, recovery, evidence, integrity } = engine;
  const troubles = troublesOf(engine, status);
  // An engine that makes progress is not called healthy while something else is wrong with it.
  const isWell = troubles.every(({ tone, label }) => tone === "blue" && label !== engine.state);
  const troubleNote = ({ tone, text, incident }) =>
    h("p", { class: `note ${tone}` }, text, incidentLink(incident));
  const unusable = relay.fallback?.problem ? [`The fallback is not used. ${relay.fallback.problem}`] : [];
  return h(
    "section",
    { class: `card engine ${isWell ? engine.state : troubles[0].tone}`, "data-key": `engine ${engine.name}`, "aria-label": engine.name },
    h(
      "div",
      { class: "row" },
      h("h2", {}, engine.name),
      h("span", { class: "badges" }, isWell && badge(engine.state), troubles.map(({ label, tone }) => badge(label, tone))),
      pauseButton(engine, status, refresh),
    ),
    h("div", {}, isWell && h("p", { class: "reason" }, engine.reason), troubles.map(troubleNote)),
    facts({
      Mode: relay.mode,
      "Open requests": count(relay.in_flight),
      Held: count(relay.held),
      "At the fallback": relay.fallback ? count(relay.fallback.in_flight) : null,
      [`Bad in ${span(quality.window)}`]: quality.responses ? shareOf(quality.bad, quality.responses) : "–",
      [`Failed in ${span(relay.requests.window)}`]: relay.requests.total ? shareOf(relay.requests.failed, relay.requests.total) : "–",
      ...probeFacts(integrity),
      "Restart by": `${words(recovery.restarter ?? "nothing")}${recovery.dry_run ? " (dry run)" : ""}`,
      "Recent restarts": recovery.restarts_in_window,
      Behind: engine.routers.join(", ") || null,
    }),
    h("div", {}, integrityNote(integrity), recovery.remedies.map(remedyNote)),
    h("div", {}, [...engine.notes, ...unusable].map((note) => h("p", { class: "note" }, note))),
    h("div", {}, engine.members.length > 0 && memberTable(engine)),
    h("div", {}, engine.ranks.length > 0 && !engine.members.length && rankTable(engine), stacks(evidence.stacks)),
    h("div", {}, gpuFaults(evidence), !engine.ready && evidence.gpus.length > 0 && gpuTable(engine)),
    history,
  );
}

function history({ name, relay }, series, chosenSpan) {
  const title = h("h3", {}, h("a", { href: address("captures", "", { engine: name }) }, "Bad responses"));
  return [
    h("div", { class: "row" }, title, choices("Time span", SPANS, chosenSpan, (value) => go("", "", { span: value }))),
    series ? chart(series) : h("p", { class: "muted" }, "The store cannot be read."),
    relay.requests.failed > 0 && h("p", { class: "muted" }, `Not in the chart: ${failureFigures(relay.requests)}`),
  ];
}

function probeFacts({ window, cached, cached_wrong, uncached, uncached_wrong, inconclusive, audits, audits_wrong }) {
  if (!(cached + uncached + inconclusive)) return {};
  return {
    [`Wrong reads in ${span(window)}`]: `${cached_wrong} of ${cached} cached, ${uncached_wrong} of ${uncached} uncached`,
    "Wrong audits among them": audits ? `${audits_wrong} of ${audits}` : null,
    "Inconclusive reads": inconclusive || null,
  };
}

const integrityNote = ({ unavailable, audits_unavailable }) => [
  unavailable && h("p", { class: "muted" }, `The cache is not probed. ${unavailable}`),
  !unavailable && audits_unavailable && h("p", { class: "muted" }, `Real turns are not audited. ${audits_unavailable}`),
];

const remedyNote = ({ remedy, in_force, summary }) =>
  !in_force && h("p", { class: "muted" }, h("strong", {}, `Tried: ${words(remedy)}. `), summary);

// The worst come first, so those that are left out are no worse than the last that is shown.
function memberTable({ name, members }) {
  const rows = members.slice(0, SHOWN_MEMBERS).map((each) => [each.name, each.role, each.state ? badge(each.state) : badge("unwatched", "amber"), each.reason]);
  const more = members.length - rows.length;
  return [
    table(`Engines behind ${name}`, ["Engine", "Role", "State", "Reason"], rows),
    more > 0 && h("p", { class: "muted" }, `And ${more} more; \`status --json\` lists them all.`),
  ];
}

function rankTable({ name, ranks, evidence }) {
  const rows = ranks.map((rank) => {
    const seen = evidence.ranks.find((each) => each.dp_rank === rank.dp_rank) ?? {};
    const heartbeat = seen.heartbeat_age == null ? "–" : `${span(seen.heartbeat_age)} ago`;
    const state = [badge(rank.state), " ", words(rank.reason_code)];
    return [String(rank.dp_rank), state, heartbeat, String(seen.running ?? "–"), String(seen.waiting ?? "–")];
  });
  return table(`Ranks of ${name}`, ["DP rank", "State", "Heartbeat", "Running", "Waiting"], rows);
}

const gpuFaults = (evidence) =>
  evidence.gpu_faults.map(({ text, age }) =>
    h("p", { class: "note" }, `GPU fault: ${text}${age ? `, ${span(age)} ago` : ""}.`),
  );

function gpuTable({ name, evidence }) {
  const beside = (now, serving, unit) =>
    now == null ? "–" : `${Math.round(now)}${unit}${serving ? ` (${Math.round(serving)}${unit})` : ""}`;
  const rows = evidence.gpus.map((gpu) => [
    [gpu.host, gpu.gpu, gpu.rank?.replaceAll("scheduler_", "")].filter(Boolean).join(" "),
    gpu.state,
    beside(gpu.memory_traffic_percent, gpu.peak_traffic_percent, "%"),
    beside(gpu.power_watts, gpu.serving_power_watts, " W"),
  ]);
  return table(`GPUs of ${name}`, ["GPU", "State", "Memory traffic (serving)", "Power (serving)"], rows);
}
