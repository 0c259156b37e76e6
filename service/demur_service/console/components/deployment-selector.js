// The header's deployment: a selector for an admin once there are several, or a bound key's name.

import { get, session } from "../api.js";
import { html, setChildren, skipUnchanged } from "../dom.js";
import { confirmAction } from "./actions.js";
import { badge } from "./badges.js";
import { selectInput } from "./fields.js";
import { discardPendingUploads, hasPendingUploads } from "./uploads.js";

export const DEFAULT_DEPLOYMENT = "default";
export const DEPLOYMENTS_PATH = "v1/admin/deployments";
const STORAGE_NAME = "demur.deployment";

export const getSelectedDeployment = () => sessionStorage.getItem(STORAGE_NAME) ?? DEFAULT_DEPLOYMENT;
export const clearSelectedDeployment = () => sessionStorage.removeItem(STORAGE_NAME);

/** Reload the console for the deployment `name`, so that no page keeps results or queued requests of another. */
export async function switchDeployment(name) {
  function reload() {
    discardPendingUploads();
    sessionStorage.setItem(STORAGE_NAME, name);
    location.reload();
  }
  if (!hasPendingUploads()) return reload();
  const content = html.p("An upload is unfinished. Switching discards it.");
  await confirmAction({ title: `Switch to ${name}?`, content, confirmLabel: "Switch", onConfirm: reload });
}

/** Returns `update(key)`, which sets `session.deployment` and fills `outlet` for that API key, or for null. */
export function deploymentSelector(outlet) {
  const render = skipUnchanged((role, selected, names) => {
    if (!selected) return setChildren(outlet);
    if (role !== "admin") return setChildren(outlet, badge("plain", `Deployment: ${selected}`));
    const options = names.map((name) => [name, name]);
    if (!names.includes(selected)) options.push([selected, `${selected} (retired)`]);
    const select = selectInput({ "aria-label": "Deployment", onchange }, options);
    select.value = selected;
    setChildren(outlet, select);

    async function onchange() {
      const name = select.value;
      select.value = selected; // Until the reload, which may be cancelled.
      await switchDeployment(name);
    }
  });

  return async (key) => {
    const names = key?.role === "admin" ? (await get(DEPLOYMENTS_PATH)).deployments.map(({ name }) => name) : [];
    const selected = getSelectedDeployment();
    // A retired selection stays: another deployment must not answer in its place unnoticed.
    const hasChoice = names.length > 1 || (names.length === 1 && selected !== DEFAULT_DEPLOYMENT);
    session.deployment = key?.deployment ?? (hasChoice ? selected : null);
    render(key?.role, session.deployment, names);
  };
}
