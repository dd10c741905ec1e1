// Calls the admin API. Paths are relative, so the page also works under a proxy's prefix.

import { withQuery } from "./address.js";

const TIME_LIMIT_MS = 8000;
// A comparison or a report may wait a minute for another, and then take a minute itself.
const SLOW_LIMIT_MS = 125_000;
const SLOW = /^api\/(compare|reports)/;
const MAX_CACHED = 100;
const TOKEN = "sglang-watchdog-token";
const WRONG_TOKEN = "That token is wrong.";

export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

async function call(path, options = {}) {
  const token = sessionStorage.getItem(TOKEN);
  const headers = { ...options.headers, ...(token && { Authorization: `Bearer ${token}` }) };
  const signal = AbortSignal.timeout(SLOW.test(path) ? SLOW_LIMIT_MS : TIME_LIMIT_MS);
  const response = await fetch(path, { ...options, headers, signal, cache: "no-store" }).catch(() => {
    throw new ApiError(0, "The watchdog does not answer.");
  });
  const body = await response.json().catch(() => null);
  if (response.ok && body) return body;
  if (response.status === 401 && token) throw new ApiError(401, WRONG_TOKEN);
  throw new ApiError(response.status, problemOf(body?.detail) ?? `HTTP ${response.status}`);
}

function problemOf(detail) {
  if (Array.isArray(detail)) return detail.map(({ loc, msg }) => `${loc.at(-1)}: ${msg}.`).join(" ");
  return typeof detail === "string" ? `${detail[0].toUpperCase()}${detail.slice(1)}.` : null;
}

export const get = (path, query) => call(withQuery(path, query));

// Keeps an answer for `seconds`, for the routes that make the watchdog read its store.
const answers = new Map();
export async function cachedGet(path, query, seconds) {
  const key = withQuery(path, query);
  if (!(answers.get(key)?.until > Date.now())) {
    const answer = await call(key);
    if (answers.size >= MAX_CACHED) answers.clear();
    answers.set(key, { answer, until: Date.now() + seconds * 1000 });
  }
  return answers.get(key).answer;
}

// On a 401, asks the user for the token and tries again, until it is accepted or the user cancels.
export async function withToken(request) {
  for (;;) {
    try {
      return await request();
    } catch (error) {
      if (error.status !== 401 || !(await askForToken())) throw error;
    }
  }
}

export const post = (path, body) =>
  withToken(() => call(path, { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) }));

// Call it only after a 401, since it takes a token that is already kept to be wrong.
export function askForToken() {
  const dialog = document.getElementById("sign-in");
  const field = document.getElementById("token");
  document.getElementById("sign-in-problem").textContent = sessionStorage.getItem(TOKEN) ? WRONG_TOKEN : "";
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      const given = dialog.returnValue === "use";
      if (given) sessionStorage.setItem(TOKEN, field.value.trim());
      field.value = "";
      resolve(given);
    };
  });
}
