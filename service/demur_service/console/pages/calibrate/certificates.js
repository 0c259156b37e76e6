// Every certificate, with the way to serve it.

import { session } from "../../api.js";
import { html } from "../../dom.js";
import { formatBound, formatDateTime, formatShortId } from "../../format.js";
import { downloadButton } from "../../components/actions.js";
import { badge, demonstrationMark, provisionalMark } from "../../components/badges.js";
import { formatUnit } from "../../components/guarantee.js";
import { emptyState } from "../../components/notices.js";
import { table } from "../../components/table.js";

const { a, bdi, button, code, div, p, small } = html;

export function certificateTable(certificates, activations, models, { createActivateHandler, outlet, getMetricTitle }) {
  if (!certificates.length) return emptyState("No certificates yet.", "The service answers nothing until one is activated.");

  function stateCell({ id, active, model }) {
    if (active) return badge("good", "Served");
    if (!models.some(({ fingerprint }) => fingerprint === model)) return small("Not servable: its model is not registered");
    const verb = activations.some(({ certificate }) => certificate === id) ? "Roll back" : "Activate";
    return button({ "data-focus": `activate ${id}`, onclick: createActivateHandler(id, verb) }, verb);
  }

  function row(summary) {
    const { id, guarantees } = summary;
    const [{ delta, demonstration, population, provisional, unit }] = guarantees;
    return [
      [code(formatShortId(id)), small(formatDateTime(summary.created_at))],
      div(
        demonstration && p(demonstrationMark()),
        provisional && p(provisionalMark(delta)),
        guarantees.map((each) => p(guarantees.length > 1 && [bdi(each.policy), ": "], formatBounds(each, getMetricTitle))),
        unit !== "image" && p(formatUnit(unit)),
        small({ class: "clamp" }, bdi(population)),
      ),
      div(
        { class: "row links" },
        a({ href: `#/calibrate/${id}`, "data-focus": `compare ${id}` }, summary.active ? "Details" : "Compare"),
        a({ href: `#/report/${id}`, "data-focus": `report ${id}` }, "Report"),
        downloadButton({ label: "Download", path: `v1/admin/certificates/${id}`, filename: `certificate-${formatShortId(id)}.json`, outlet }),
      ),
      [stateCell(summary), session.deployment && summary.deployments.length > 0 && small(`In ${summary.deployments.join(", ")}`)],
    ];
  }

  return table("Certificates", ["Certificate", "Guarantee", "Read", "State"], certificates.map(row));
}

function formatBounds({ bounds }, getMetricTitle) {
  if (!bounds) return badge("bad", "Suspended");
  return Object.entries(bounds).map(([metric, bound]) => `${getMetricTitle(metric)} ${formatBound(bound)}`).join(" · ");
}
