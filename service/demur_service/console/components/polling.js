// Polling, within the key's rate limit.

import { session, sleep } from "../api.js";
import { html, setChildren } from "../dom.js";
import { showError } from "./notices.js";

const RETRY_DELAY_MS = 3000;
/** Of a key's rate limit. The rest is left for the user's actions, and for programs that share the key. */
const MAX_POLLING_FRACTION = 0.25;

/** Run `step`, which resolves to the milliseconds until its next run, while the tab is visible. */
export async function poll(signal, step) {
  while (!signal.aborted) {
    await sleep(await step());
    while (document.hidden) {
      await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
    }
  }
}

/** The delay after `requestCount` requests that keeps polling within MAX_POLLING_FRACTION. */
function getMinDelayMs(requestCount) {
  return session.ratePerMinute ? (60_000 * requestCount) / (MAX_POLLING_FRACTION * session.ratePerMinute) : 0;
}

/**
 * A page whose content appears once `load(signal, argument)` has succeeded. `load` is polled: it
 * resolves to the interval in milliseconds, which is lengthened for a rate-limited key, and must
 * render nothing once its signal is aborted. `page.reload()` runs it again at once.
 */
export function polledPage({ title, purpose, content, load, onEnter }) {
  const outlet = html.div({ class: "state" }, html.p({ class: "waiting" }, "Loading…"));
  const body = html.div({ class: "stack loose", hidden: true }, content);
  const root = html.div(html.div({ class: "heading" }, html.h1(title), html.p(purpose)), outlet, body);
  let visitSignal, argument, controller, shownError;

  async function loadOnce(signal) {
    try {
      const intervalMs = await load(signal, argument);
      if (!signal.aborted) {
        shownError = null;
        setChildren(outlet);
        body.hidden = false;
      }
      return intervalMs;
    } catch (problem) {
      // An unchanged alert is left in place, so that a screen reader announces it once.
      if (!signal.aborted && shownError !== problem.message) {
        shownError = problem.message;
        showError(outlet, problem, reload, !body.hidden && "The content below may be out of date.");
      }
      return problem.retryAfterMs || RETRY_DELAY_MS;
    }
  }

  function reload() {
    controller?.abort();
    controller = new AbortController();
    shownError = null;
    const signal = AbortSignal.any([visitSignal, controller.signal]);
    poll(signal, async () => {
      const initialCount = session.requestCount;
      const intervalMs = await loadOnce(signal);
      return Math.max(intervalMs, getMinDelayMs(session.requestCount - initialCount));
    });
  }

  function enter(signal, newArgument) {
    [visitSignal, argument] = [signal, newArgument];
    onEnter?.(signal);
    reload();
  }

  return { title, root, enter, reload };
}
