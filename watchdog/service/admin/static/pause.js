// The dialog that pauses and resumes recovery. Either takes a second step, which a double click cannot make.

import { post } from "./api.js";
import { h } from "./dom.js";
import { pauseSentence } from "./trouble.js";

const DURATIONS = { "15 min": "15m", "30 min": "30m", "1 h": "1h", "4 h": "4h", "12 h": "12h", "24 h": "24h", "7 days": "168h" };

export const pauseButton = (engine, status, refresh) =>
  h("button", { onclick: () => openDialog(engine, status.now, refresh) }, engine.recovery.paused ? "Change the pause" : "Pause restarts");

function openDialog({ name, recovery }, now, refresh) {
  const dialog = document.getElementById("pause");
  const problem = h("p", { class: "problem", role: "alert" });
  const options = Object.entries(DURATIONS).map(([text, value]) => h("option", { value, selected: value === "30m" }, text));
  const duration = h("select", {}, options);
  const reason = h("input", { maxlength: 200, autocomplete: "off", value: recovery.pause_reason });
  let isSending = false;
  const send = async (path, fields) => {
    if (isSending) return;
    isSending = true;
    problem.textContent = "";
    await post(path, { engine: name, ...fields }).then(
      () => dialog.close(),
      (error) => (problem.textContent = error.message),
    );
    isSending = false;
    refresh();
  };
  const onsubmit = (event) => (event.preventDefault(), send("api/pause", { for: duration.value, reason: reason.value }));
  const form = h(
    "form",
    { onsubmit },
    h("h2", { id: "pause-title" }, `Pause restarts of ${name}`),
    h("p", { class: "muted" }, recovery.paused ? pauseSentence(recovery, now) : "Remedies stop too. Watching and paging go on."),
    h("label", {}, "For", duration),
    h("label", {}, "Reason", reason),
    problem,
    h(
      "div",
      { class: "row" },
      h("button", { class: "primary" }, "Pause"),
      recovery.paused && h("button", { type: "button", onclick: () => send("api/resume") }, "Resume now"),
      h("button", { type: "button", onclick: () => dialog.close() }, "Cancel"),
    ),
  );
  dialog.replaceChildren(form);
  dialog.showModal();
}

// The second click of a double click lands on whatever the first has put under the pointer.
addEventListener(
  "click",
  (event) => {
    if (event.detail > 1 && event.target.closest("button")) event.preventDefault(), event.stopPropagation();
  },
  { capture: true },
);
