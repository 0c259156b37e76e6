// The service's public API. Paths are relative, so the console also works under a proxy's prefix.

const KEY_STORAGE_NAME = "demur.key";
const UNREACHABLE_MESSAGE = "The service cannot be reached. Check that it runs, and try again.";
const DEFAULT_RETRY_DELAY_MS = 1000;
const MAX_READ_ATTEMPTS = 5;
/** The requests that get `session.deployment` as a parameter, unless their `query` has that name. */
const DEPLOYMENT_REQUESTS = [
  /^GET v1\/(promise|reviews\/(labelled|unknown))$/,
  /^GET v1\/admin\/(activations|certificates|certificates\/\w+\/report|guarantees|targets|watch\/(scores|series))$/,
  /^(GET|POST) v1\/slides$/,
  /^POST v1\/(predict|reviews\/lease)$/,
  /^POST v1\/admin\/(calibrations|certificates\/\w+\/activate|explorations|guarantees\/.+)$/,
];

/** A failed request: an RFC 9457 problem document, or no usable response (status 0). */
export class Problem extends Error {
  constructor(status, { code, detail }, retryAfterS = 0) {
    super(detail ?? `The service, or a proxy before it, answered with status ${status}.`);
    Object.assign(this, { status, code, retryAfterMs: 1000 * retryAfterS });
  }

  /** Whether the same request may succeed later. */
  get isRetryable() {
    return [0, 408, 429].includes(this.status) || this.status >= 500;
  }
}

/**
 * The API key, which lasts as long as the tab, and its use. Fires `unauthorized` on a 401, and
 * `change` after a successful admin request that is not a GET.
 */
export const session = Object.assign(new EventTarget(), {
  getKey: () => sessionStorage.getItem(KEY_STORAGE_NAME),
  setKey: (key) => sessionStorage.setItem(KEY_STORAGE_NAME, key),
  clearKey: () => sessionStorage.removeItem(KEY_STORAGE_NAME),
  keyId: null,
  /** The name of the selected or bound deployment; null if there is nothing to select. */
  deployment: null,
  /** The key's rate limit, or null. */
  ratePerMinute: null,
  /** Requests so far that count against the rate limit. */
  requestCount: 0,
});

export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** Resolves to `send()`, which is repeated after each 429 for as long as `shouldRetry(attemptCount)`. */
export async function retryWhileBusy(send, shouldRetry) {
  for (let attemptCount = 1; ; attemptCount++) {
    try {
      return await send();
    } catch (problem) {
      if (problem.status !== 429) throw problem;
      await sleep(problem.retryAfterMs || DEFAULT_RETRY_DELAY_MS);
      if (!shouldRetry(attemptCount)) throw problem;
    }
  }
}

/**
 * Resolves to the response body as a Blob, or rejects with a Problem. A GET waits out a 429.
 * `options` has `query`, `headers`, `body` or `json`, and `onUpload(sentBytes, totalBytes)`.
 */
export function request(method, path, options = {}) {
  const send = () => sendRequest(method, path, options);
  return method === "GET" ? retryWhileBusy(send, (attemptCount) => attemptCount < MAX_READ_ATTEMPTS) : send();
}

/** Send a request that outlives the page, as on `pagehide`. Its response and any error are ignored. */
export function sendKeepaliveRequest(method, path, json) {
  const headers = { Authorization: `Bearer ${session.getKey()}`, "Content-Type": "application/json" };
  fetch(path, { method, headers, body: JSON.stringify(json), keepalive: true }).catch(() => {});
}

// XMLHttpRequest, because fetch has no upload progress.
async function sendRequest(method, path, { query = {}, headers = {}, body, json, onUpload }) {
  const deployment = DEPLOYMENT_REQUESTS.some((pattern) => pattern.test(`${method} ${path}`)) ? session.deployment : null;
  const parameters = Object.entries({ deployment, ...query }).filter(([, value]) => value != null && value !== "");
  const xhr = new XMLHttpRequest();
  xhr.open(method, parameters.length ? `${path}?${new URLSearchParams(parameters)}` : path);
  xhr.responseType = "blob";
  for (const [name, value] of Object.entries(headers)) xhr.setRequestHeader(name, value);
  if (session.getKey()) xhr.setRequestHeader("Authorization", `Bearer ${session.getKey()}`);
  if (json) xhr.setRequestHeader("Content-Type", "application/json");
  if (body instanceof Blob) xhr.setRequestHeader("Content-Type", "application/octet-stream");
  if (onUpload) xhr.upload.onprogress = (event) => onUpload(event.loaded, event.total);
  if (path.startsWith("v1/")) session.requestCount++;
  await new Promise((resolve) => {
    xhr.onloadend = resolve;
    xhr.send(json ? JSON.stringify(json) : body);
  });
  if (xhr.status >= 200 && xhr.status < 300) {
    if (method !== "GET" && path.startsWith("v1/admin/")) session.dispatchEvent(new Event("change"));
    return xhr.response;
  }
  const problem = await readProblem(xhr);
  if (problem.status === 401) session.dispatchEvent(new CustomEvent("unauthorized", { detail: problem }));
  throw problem;
}

async function readProblem(xhr) {
  const { status, response } = xhr;
  if (!status) return new Problem(0, { detail: UNREACHABLE_MESSAGE });
  const isDocument = response?.type === "application/problem+json";
  const retryAfterS = Number(xhr.getResponseHeader("Retry-After")) || 0;
  return new Problem(status, isDocument ? JSON.parse(await response.text()) : {}, retryAfterS);
}

const createJsonMethod = (method) => async (path, options) =>
  JSON.parse(await (await request(method, path, options)).text());

export const get = createJsonMethod("GET");
export const post = createJsonMethod("POST");
export const put = createJsonMethod("PUT");
export const patch = createJsonMethod("PATCH");
export const getBlob = (path, options) => request("GET", path, options);

/** Not `crypto.randomUUID`, which is missing on plain HTTP beyond loopback. */
export const createRandomId = () => crypto.getRandomValues(new Uint32Array(4)).join("-");
