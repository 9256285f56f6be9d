// The app's HTTP interface. Addresses are relative, so the page works wherever it is mounted.

const TOKEN = "nessi-token";
const IS_LOCAL = ["127.0.0.1", "localhost"].includes(location.hostname);

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** `nessi serve` passes its token in the fragment, which no server and no log sees.
 *  On any other host, a stranger's link could sign the user in to the stranger's account. */
export function takeToken() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (!token || !IS_LOCAL) return;
  localStorage.setItem(TOKEN, token);
  history.replaceState(null, "", location.pathname + location.search);
}

let signIn = null; // how the last request got in

export async function request(method, path, options = {}) {
  const { body, signal } = options;
  const token = localStorage.getItem(TOKEN);
  const headers = {
    ...(token && { authorization: `Bearer ${token}` }),
    ...(body && { "content-type": "application/json" }),
  };
  const response = await fetch(path, { method, headers, signal, body: body && JSON.stringify(body), redirect: "manual" });
  if (response.ok) {
    signIn = token ? "token" : "site";
    return response;
  }
  const status = response.type === "opaqueredirect" ? 401 : response.status; // to the site's sign-in form
  if (status === 401 && token) {
    // An earlier server on this port left it, and it would hide the sign-in of the present one.
    if (localStorage.getItem(TOKEN) === token) localStorage.removeItem(TOKEN);
    return request(method, path, options);
  }
  const { error } = await response.json().catch(() => ({}));
  throw new Refusal(status, wordsFor(status, typeof error === "string" ? error : null));
}

function wordsFor(status, error) {
  if (status === 401 && signIn === "site") return "You are no longer signed in. Sign in again; what you wrote is kept.";
  if (status === 401) return error ?? "Sign in first.";
  if (status === 413) return "This message is too large.";
  return error ?? (status >= 500 ? "The server has a problem. Try again in a moment." : "The server refused this.");
}

export function explain(error) {
  return error instanceof Refusal ? error.message : "The server cannot be reached.";
}

export async function get(path) {
  return parse(await (await request("GET", path, { signal: AbortSignal.timeout(30_000) })).text());
}

/** For its effect only: a stream in reply would hold one of the browser's six connections. */
export async function post(path, body) {
  await (await request("POST", path, { body })).body?.cancel();
}

/** An EventSource cannot send a token, so the frames are read here. */
export async function* frames(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let [line, data] = ["", ""];
  for (let chunk; !(chunk = await reader.read()).done; ) {
    const pieces = chunk.value.split("\n");
    pieces[0] = line + pieces[0];
    line = pieces.pop();
    for (const piece of pieces) {
      if (piece.startsWith("data: ")) data = piece.slice(6);
      else if (!piece && data) {
        yield parse(data);
        data = "";
      }
    }
  }
}

/** A long number, such as an order's id, keeps its digits where JavaScript would round it. */
export function parse(json) {
  if (!/[\d.]{16}/.test(json)) return JSON.parse(json);
  return JSON.parse(json, (key, value, context) => {
    if (!context || typeof value !== "number") return value;
    const isRounded = Math.abs(value) > Number.MAX_SAFE_INTEGER || context.source.replace(/^[-0.]+|e.*|\./gi, "").length > 17;
    return isRounded ? JSON.rawJSON(context.source) : value;
  });
}

export function sleep(ms) {
  return new Promise((resolve) => setTimeout(resolve, ms));
}

export function newId() {
  return Array.from(crypto.getRandomValues(new Uint8Array(12)), (byte) => byte.toString(16).padStart(2, "0")).join("");
}
