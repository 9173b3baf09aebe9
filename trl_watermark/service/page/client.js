// Calls to the service. Every failure becomes a Problem that says what happened and what to do.

import { byId } from "./dom.js";

class Problem extends Error {}

const TRY_LATER = "Try again in a minute, and if it goes on, tell whoever runs this service.";
const ADVICE = {
  401: "The access token is missing or wrong. Enter it at the top of the page, and try again.",
  403: "The service refuses requests to this address. Tell whoever runs it.",
  408: "The upload stalled. Check your connection, and try again.",
  413: "It is larger than this service accepts. Split it, and check the parts.",
  429: "The service has had too many requests. Try again in a minute.",
  502: `The checking service isn't answering (error 502). ${TRY_LATER}`,
  503: `The checking service is busy or stopped (error 503). ${TRY_LATER}`,
  504: "The check took longer than the connection allows (error 504). Split the text, or try again later.",
};
const MAX_WAITS = 10;

async function call(path, { onWait, ...request } = {}, waitsLeft = MAX_WAITS) {
  let response, body;
  try {
    response = await fetch(path, { cache: "no-store", ...request });
    body = await response.text();
  } catch {
    request.signal?.throwIfAborted();
    throw new Problem(`The service can't be reached. Check your connection. ${TRY_LATER}`);
  }
  const seconds = Number(response.headers.get("Retry-After"));
  if ([429, 503].includes(response.status) && onWait && waitsLeft && seconds > 0 && seconds <= 60) {
    onWait();
    await pause(seconds, request.signal);
    return call(path, { onWait, ...request }, waitsLeft - 1);
  }
  const answer = parsed(body);
  if (response.ok && answer) return answer;
  if (response.ok) throw notOurs();
  if (response.status === 422 && typeof answer?.detail === "string") throw new Problem(answer.detail);
  throw new Problem(ADVICE[response.status] ?? `The service answered with error ${response.status}. ${TRY_LATER}`);
}

const notOurs = () =>
  new Problem(
    "Something other than the service answered, perhaps a sign-in page. Sign in in a new tab, and try again.",
  );

function parsed(body) {
  try {
    return JSON.parse(body);
  } catch {
    return null;
  }
}

function pause(seconds, signal) {
  return new Promise((resolve, reject) => {
    setTimeout(resolve, seconds * 1000);
    signal.addEventListener("abort", () => reject(signal.reason), { once: true });
  });
}

function post(path, body, limit, options) {
  if (body.size > limit) throw new Problem(`${ADVICE[413]} The limit is ${limit / 2 ** 20} MB.`);
  const token = byId("token").value.trim();
  if (!/^[ -~]*$/.test(token)) throw new Problem(ADVICE[401]); // No header can hold it.
  const headers = { "Content-Type": body.type, ...(token && { Authorization: `Bearer ${token}` }) };
  return call(path, { method: "POST", headers, body, ...options });
}

/** Asked before every check, since the service may have restarted with another model. */
export async function fetchAbout(signal) {
  const about = await call("about", { signal });
  if (!about.models) throw notOurs();
  dispatchEvent(new CustomEvent("about", { detail: about }));
  return about;
}

/** A check: all that a record shows. `options` holds an abort `signal`, and `onWait` for when the service is busy. */
export async function checkText(text, prompt, options) {
  const about = await fetchAbout(options.signal);
  text = text.toWellFormed();
  prompt = typeof prompt === "string" ? (prompt.trim() ? prompt.toWellFormed() : null) : prompt;
  const body = new Blob([JSON.stringify({ text, prompt })], { type: "application/json" });
  const answer = await post("detect", body, about.max_body_bytes, options);
  if (!answer.verdict) throw notOurs();
  return { text, prompt, answer, about };
}

/** A file's texts, each with a `name`, `prompt`, `note` and `sha256`. The file's name stays out of a proxy's log. */
export async function readFile(file, fileName, column, options) {
  const about = await fetchAbout(options.signal);
  try {
    await file.slice(0, 1).arrayBuffer();
  } catch {
    throw new Problem("The file can't be opened. If it has changed or moved, add it again.");
  }
  const suffix = fileName.match(/(\.[a-z0-9]{1,12}(\.gz)?)?$/i)[0];
  const query = new URLSearchParams({ suffix, ...(column && { column }) });
  const body = new Blob([file], { type: "application/octet-stream" });
  const named = (words) => words.replaceAll(`(file)${suffix}`, () => fileName);
  const { name, sha256, texts } = await post(`read?${query}`, body, about.max_file_bytes, options).catch((error) => {
    throw error instanceof Problem ? new Problem(named(error.message)) : error;
  });
  if (!texts) throw notOurs();
  const label = (id) => (id.startsWith(name) ? fileName + id.slice(name.length) : `${fileName}: ${id}`);
  return texts.map((found) => ({ ...found, name: label(String(found.id)), note: named(found.note), sha256 }));
}

/** For each text, the index of an earlier one that it mostly repeats, or null. Past the limit, openings are compared. */
export async function findOriginals(texts, limit) {
  for (let length = limit; ; length >>= 1) {
    const openings = texts.map((text) => text.slice(0, length).toWellFormed());
    const body = new Blob([JSON.stringify({ texts: openings })], { type: "application/json" });
    if (body.size <= limit || !length) return (await post("copies", body, limit)).originals;
  }
}
