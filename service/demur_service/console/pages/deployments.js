// Deployments: list, switch, create and retire.

import { get, post, request } from "../api.js";
import { html, setChildren, setChildrenKeepingFocus, skipUnchanged } from "../dom.js";
import { formatCount, formatDateTime, formatQuantity, formatShortId } from "../format.js";
import { confirmAction, createActionHandler } from "../components/actions.js";
import { badge } from "../components/badges.js";
import { DEFAULT_DEPLOYMENT, DEPLOYMENTS_PATH, getSelectedDeployment, switchDeployment } from "../components/deployment-selector.js";
import { field, selectInput, setOptions } from "../components/fields.js";
import { guaranteeCard } from "../components/guarantee.js";
import { notice } from "../components/notices.js";
import { polledPage } from "../components/polling.js";
import { panel, table } from "../components/table.js";

const { b, bdi, button, code, div, form, input, p, small } = html;
const CERTIFICATES_PATH = "v1/admin/certificates";
const MAX_POPULATION_CHARACTERS = 50;
/** These lists are those of the whole service, whichever deployment is selected. */
const NO_DEPLOYMENT = { deployment: null };

function stateCell({ ready, not_ready_cause, suspended_policies, drifted_keys }) {
  if (!ready) return [badge("bad", "Not ready"), small(not_ready_cause)];
  if (suspended_policies.length) return badge("bad", `Suspended: ${suspended_policies.join(", ")}`);
  return drifted_keys ? badge("warning", `Drifted: ${formatQuantity(drifted_keys, "key")}`) : badge("good", "Ready");
}

/** Resolves to whether the certificate with the id `certificate` was activated in the new deployment `name`. */
async function confirmCreation(name, certificate) {
  const guarantee = await get("v1/promise", { query: { certificate, ...NO_DEPLOYMENT } });
  return confirmAction({
    title: `Create the deployment ${name}?`,
    content: [
      p("Its requests are decided under this guarantee, which holds only for images from the population that it names."),
      Object.keys(guarantee.policies).map((policy) => guaranteeCard(guarantee, policy)),
    ],
    confirmLabel: "Create",
    onConfirm: () => post(`${CERTIFICATES_PATH}/${certificate}/activate`, { query: { deployment: name } }),
  });
}

function confirmRetirement({ name, bound_keys }) {
  return confirmAction({
    title: `Retire ${name}?`,
    content: [
      p("It stops answering at once. Its decisions, review queue and suspensions stay, and creating it again restores it."),
      bound_keys > 0 && notice("warning", `It has ${formatQuantity(bound_keys, "bound key")}, whose requests will be refused.`),
    ],
    confirmLabel: "Retire",
    onConfirm: () => request("DELETE", `${DEPLOYMENTS_PATH}/${name}`),
  });
}

export function deploymentsPage() {
  const [list, outlet] = [div(), div({ role: "status" })];
  const name = input({ name: "deployment", required: true, maxlength: 63, pattern: "[a-z0-9][a-z0-9._\\-]*", placeholder: "north", autocomplete: "off" });
  const certificate = selectInput({ name: "certificate", required: true }, []);

  const onsubmit = createActionHandler(outlet, async ({ target }) => {
    const newName = name.value;
    // Activating into an existing name would replace what that deployment serves.
    if ((await get(DEPLOYMENTS_PATH)).deployments.some((each) => each.name === newName)) {
      setChildren(outlet, notice("warning", b(newName), " exists. To change its certificate, switch to it and use Calibrate."));
    } else if (await confirmCreation(newName, certificate.value)) {
      setChildren(outlet, notice("good", b(newName), " is now served. Bind keys to it on the Keys page."));
      target.reset();
      page.reload();
    }
  });

  async function retireDeployment(deployment) {
    if (!(await confirmRetirement(deployment))) return;
    if (deployment.name === getSelectedDeployment()) await switchDeployment(DEFAULT_DEPLOYMENT);
    else page.reload();
  }

  const actionButton = (verb, name, onclick) => button({ "aria-label": `${verb} ${name}`, "data-focus": `${verb} ${name}`, onclick }, verb);
  const row = (deployment) => [
    [deployment.name, deployment.name === getSelectedDeployment() && small("Selected")],
    deployment.certificate ? [code(formatShortId(deployment.certificate)), small({ class: "clamp" }, bdi(deployment.population))] : "None",
    code(formatShortId(deployment.model)),
    formatDateTime(deployment.activated_at),
    formatCount(deployment.bound_keys),
    stateCell(deployment),
    div(
      { class: "row" },
      deployment.name !== getSelectedDeployment() && actionButton("Select", deployment.name, () => switchDeployment(deployment.name)),
      deployment.name !== DEFAULT_DEPLOYMENT && actionButton("Retire", deployment.name, () => retireDeployment(deployment)),
    ),
  ];
  const headings = ["Name", "Certificate", "Model", "Since", "Bound keys", "State", "Action"];
  const renderDeployments = skipUnchanged((deployments) => setChildrenKeepingFocus(list, table("Deployments", headings, deployments.map(row))));
  const renderOptions = skipUnchanged((options) => setOptions(certificate, [["", "Choose one"], ...options]));

  const page = polledPage({
    title: "Deployments",
    purpose: "Each serves one certificate to one site, with its own monitor and review queue. The other pages show the selected one.",
    content: [
      panel("All deployments", list),
      panel(
        "New deployment",
        form({ class: "fields", onsubmit }, field("Name", name), field("Certificate", certificate), button({ class: "primary" }, "Create deployment")),
        small("A name has lower-case letters, digits, dots, hyphens and underscores."),
        outlet,
      ),
    ],
    async load(signal) {
      const [{ deployments }, { certificates }] = await Promise.all([get(DEPLOYMENTS_PATH), get(CERTIFICATES_PATH, { query: NO_DEPLOYMENT })]);
      if (signal.aborted) return 0;
      renderDeployments(deployments);
      const describe = ({ id, guarantees: [{ population }] }) => [id, `${formatShortId(id)}: ${population.slice(0, MAX_POPULATION_CHARACTERS)}`];
      renderOptions(certificates.filter(({ model }) => model).map(describe));
      return 10_000;
    },
  });
  return page;
}
