// The URL's fragment holds all that chooses a view, so that any view can be sent to a colleague.

const decoded = (text) => new URLSearchParams(`text=${text}`).get("text");

export function current() {
  const [path, ...query] = location.hash.replace(/^#\/?/, "").split("?");
  const [name, argument = ""] = path.split("/");
  return { name, argument: decoded(argument), query: Object.fromEntries(new URLSearchParams(query.join("?"))) };
}

export function withQuery(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value != null && value !== "");
  return given.length ? `${path}?${new URLSearchParams(given)}` : path;
}

export const address = (name, argument, query) =>
  withQuery(`#/${name}${argument ? `/${encodeURIComponent(argument)}` : ""}`, query);

export const go = (...parts) => (location.hash = address(...parts));
