// Small pieces that several views use.

import { askForToken } from "./api.js";
import { h } from "./dom.js";
import { words } from "./format.js";

export const badge = (code, tone = code) => h("span", { class: `badge ${tone}` }, words(code));

export const facts = (pairs) =>
  h(
    "dl",
    { class: "facts" },
    Object.entries(pairs).map(
      ([name, value]) => value != null && h("div", {}, h("dt", {}, name), h("dd", {}, String(value))),
    ),
  );

// On a narrow screen each row becomes a block, in which a cell shows its `data-label`.
export function table(label, head, rows, keys = []) {
  const row = (cells, index) =>
    h("tr", { "data-key": keys[index] }, cells.map((cell, column) => h("td", { "data-label": head[column] }, cell)));
  return h(
    "div",
    { role: "region", "aria-label": label },
    h(
      "table",
      {},
      h("thead", {}, h("tr", {}, head.map((title) => h("th", { scope: "col" }, title)))),
      h("tbody", {}, rows.map(row)),
    ),
  );
}

export const choices = (label, options, chosen, choose) =>
  h(
    "div",
    { class: "choices", role: "group", "aria-label": label },
    Object.entries(options).map(([text, value]) =>
      h("button", { "aria-pressed": String(value === chosen), onclick: () => choose(value) }, text),
    ),
  );

// `options` are pairs of a value and its text. A chosen value that is not among them is added.
export function picker(label, options, chosen, choose) {
  const isChosen = ([value]) => String(value) === String(chosen ?? "");
  const all = options.some(isChosen) ? options : [...options, [chosen, chosen]];
  const option = (pair) => h("option", { value: pair[0], selected: isChosen(pair), "data-key": `=${pair[0]}` }, pair[1]);
  const select = h("select", { "aria-label": label, onchange: (event) => choose(event.target.value) }, all.map(option));
  return h("label", { "data-key": label }, label, select);
}

export const stacks = (groups) =>
  groups.map(({ ranks, hosts, site, activity, frames }) => {
    const summary = `${ranks.join(", ")}${hosts?.length ? ` on ${hosts.join(", ")}` : ""} in ${site}${activity ? `: ${activity}` : ""}`;
    return h("details", { "data-key": ranks.join() }, h("summary", {}, summary), h("pre", {}, frames.join("\n")));
  });

export function errorCard(error, refresh) {
  const signIn = h("button", { onclick: async () => (await askForToken()) && refresh() }, "Enter the token");
  return h("section", { class: "card" }, h("p", { role: "alert" }, error.message), error.status === 401 && signIn);
}
