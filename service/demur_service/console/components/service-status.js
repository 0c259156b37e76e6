// The header's badges: readiness, and the policies that are suspended.

import { get, session } from "../api.js";
import { setChildren, skipUnchanged } from "../dom.js";
import { badge } from "./badges.js";
import { DEFAULT_DEPLOYMENT } from "./deployment-selector.js";
import { poll } from "./polling.js";

const INTERVAL_MS = 5000;

function statusBadge({ error, device, suspended_policies }) {
  if (error) return badge("bad", "Not ready");
  if (suspended_policies.length) return badge("bad", `Suspended: ${suspended_policies.join(", ")}`);
  return badge("good", `Ready on ${device.toUpperCase()}`);
}

/**
 * Keep `outlet` up to date, and return a function that updates it at once.
 * `readyz` needs no key, so every role sees it, at no cost in rate limit.
 */
export function pollServiceStatus(outlet) {
  const render = skipUnchanged((status) => {
    outlet.title = status.error ?? "";
    setChildren(outlet, status.demonstration && badge("warning", "Demonstration"), statusBadge(status));
  });
  let controller;

  function restart() {
    controller?.abort();
    const { signal } = (controller = new AbortController());
    poll(signal, async () => {
      // Without a name, `readyz` would describe any deployment that is ready.
      const status = await get("readyz", { query: { deployment: session.deployment ?? DEFAULT_DEPLOYMENT } }).catch((problem) => ({ error: problem.message }));
      if (!signal.aborted) render(status);
      return INTERVAL_MS;
    });
  }

  session.addEventListener("change", restart);
  restart();
  return restart;
}
