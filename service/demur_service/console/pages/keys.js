// Keys: create and revoke.

import { get, post, request, session } from "../api.js";
import { html, setChildren, setChildrenKeepingFocus, skipUnchanged } from "../dom.js";
import { formatCount, formatDateTime, formatIdentifier } from "../format.js";
import { confirmAction, createActionHandler } from "../components/actions.js";
import { badge } from "../components/badges.js";
import { DEPLOYMENTS_PATH } from "../components/deployment-selector.js";
import { field, selectInput, setOptions } from "../components/fields.js";
import { emptyState, notice } from "../components/notices.js";
import { polledPage } from "../components/polling.js";
import { panel, table } from "../components/table.js";

const { b, bdi, button, code, div, form, input, p, small } = html;
const KEYS_PATH = "v1/admin/keys";
const DAY_MS = 86_400_000;
const TONE_BY_STATUS = { active: "good", expired: "warning", revoked: "plain" };

function secretNotice({ name, key }) {
  const secret = input({ readonly: true, value: key, class: "secret", "aria-label": "The new key", onfocus: () => secret.select() });
  const copyKey = async ({ target }) => {
    await navigator.clipboard.writeText(key);
    target.textContent = "Copied";
  };
  return notice(
    "good stack",
    p(b("Copy the key for ", bdi(name), " now. "), "It is stored only as a hash, and is not shown again."),
    // Browsers offer the clipboard only over HTTPS and on localhost.
    div({ class: "row" }, secret, navigator.clipboard && button({ type: "button", onclick: copyKey }, "Copy")),
  );
}

/** Resolves to whether `key` was revoked. The last admin key takes a second confirmation. */
async function confirmRevocation(key) {
  const path = `${KEYS_PATH}/${key.id}`;
  let isLastAdminKey = false;
  const isConfirmed = await confirmAction({
    title: "Revoke this key?",
    content: [
      p(b(bdi(key.name)), " stops working at once and for good. Its past decisions stay."),
      key.id === session.keyId && notice("warning", "You are signed in with this key, and will be signed out."),
    ],
    confirmLabel: "Revoke",
    // Only the service can tell, since DEMUR_ADMIN_KEY is not among the listed keys.
    onConfirm: () =>
      request("DELETE", path).catch((problem) => {
        isLastAdminKey = problem.code === "last_admin_key";
        if (!isLastAdminKey) throw problem;
      }),
  });
  if (!isLastAdminKey) return isConfirmed;
  return confirmAction({
    title: "Revoke the last admin key?",
    content: [
      notice("warning", b(bdi(key.name)), " is the only active admin key. Without it, nobody can calibrate, resume a policy or create keys here."),
      p("Create another admin key first. Otherwise you need ", code("demur keys create"), " on the service’s machine."),
    ],
    confirmLabel: "Revoke anyway",
    onConfirm: () => request("DELETE", path, { query: { confirm: true } }),
  });
}

export function keysPage() {
  const [list, secretOutlet] = [div(), div()];
  const name = input({ name: "name", required: true, maxlength: 100, placeholder: "scanner-3", autocomplete: "off" });
  const role = selectInput({ name: "role" }, [["client", "Client: asks for decisions"], ["reviewer", "Reviewer: labels images"], ["admin", "Admin: may do everything"]]);
  const expiryDays = selectInput({ name: "expires_at" }, [["", "Never"], ["1", "In a day"], ["30", "In 30 days"], ["90", "In 90 days"], ["365", "In a year"]]);
  const rate = input({ name: "rate_per_minute", type: "number", min: 1, max: 1e9, placeholder: "No limit" });
  const deployment = selectInput({ name: "deployment" }, []);
  const updateBinding = () => (deployment.disabled = role.value === "admin");
  role.addEventListener("change", updateBinding);
  const renderDeployments = skipUnchanged((names) => setOptions(deployment, [["", "Any"], ...names.map((each) => [each, `Only ${each}`])]));

  const onsubmit = createActionHandler(secretOutlet, async ({ target }) => {
    const json = {
      name: name.value,
      role: role.value,
      deployment: (!deployment.disabled && deployment.value) || null,
      expires_at: expiryDays.value ? new Date(Date.now() + expiryDays.value * DAY_MS) : null,
      rate_per_minute: rate.value ? Number(rate.value) : null,
    };
    setChildren(secretOutlet, secretNotice(await post(KEYS_PATH, { json }))).querySelector("input").focus();
    target.reset();
    updateBinding();
    page.reload();
  });

  async function revokeKey(key) {
    if (await confirmRevocation(key)) page.reload();
  }

  const row = (key) => [
    [bdi(key.name), small(code(key.id))],
    [formatIdentifier(key.role), key.deployment && small(`Only ${key.deployment}`)],
    formatDateTime(key.created_at),
    key.expires_at ? formatDateTime(key.expires_at) : "Never",
    key.rate_per_minute ? `${formatCount(key.rate_per_minute)} a minute` : "None",
    badge(TONE_BY_STATUS[key.status], formatIdentifier(key.status)),
    key.status === "active" &&
      button({ "aria-label": `Revoke ${key.name}`, "data-focus": key.id, onclick: () => revokeKey(key) }, "Revoke"),
  ];
  const renderKeys = skipUnchanged((keys) =>
    setChildrenKeepingFocus(
      list,
      keys.length
        ? table("Keys", ["Name", "Role", "Created", "Expires", "Limit", "State", "Action"], keys.toReversed().map(row))
        : emptyState("No keys are stored.", "The key in DEMUR_ADMIN_KEY is not listed. Give each scanner or person one of their own."),
    ),
  );

  const page = polledPage({
    title: "Keys",
    purpose: "Who may use the service. Every decision and admin action is logged with its key.",
    content: [
      panel(
        "New key",
        form(
          { class: "fields", onsubmit },
          field("Name", name),
          field("Role", role),
          field("Deployment", deployment),
          field("Expires", expiryDays),
          field("Requests a minute", rate),
          button({ class: "primary" }, "Create key"),
        ),
        secretOutlet,
      ),
      panel("All keys", list),
    ],
    onEnter: (signal) => signal.addEventListener("abort", () => setChildren(secretOutlet)),
    async load(signal) {
      const [{ keys }, { deployments }] = await Promise.all([get(KEYS_PATH), get(DEPLOYMENTS_PATH)]);
      if (signal.aborted) return 0;
      renderKeys(keys);
      renderDeployments(deployments.map((each) => each.name));
      return 15_000;
    },
  });
  return page;
}
