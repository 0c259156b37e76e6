// A certificate's guarantee. Its sentences come from the service; this only lays them out.

import { get } from "../api.js";
import { html } from "../dom.js";
import { formatEstimate, formatExactPercent, formatShortId } from "../format.js";
import { demonstrationMark } from "./badges.js";
import { notice } from "./notices.js";
import { definitionList } from "./table.js";

const { b, bdi, code, div, li, p, ul } = html;

/** Of this certificate, or of the one being served. */
export const getGuarantee = (certificate) => get("v1/promise", { query: { certificate } });

export const formatUnit = (unit) =>
  unit === "image" ? "Each image" : [b("The average ", bdi(unit)), ", not the fraction of images"];

/** With its bound in bold. */
export const emphasizeBounds = (sentence) => sentence.split(/(at (?:most|least) [\d.e-]+%)/).map((part, index) => (index % 2 ? b(part) : part));

function sentenceList(policy) {
  if (policy.status === "suspended") {
    return notice("bad", b("Suspended. "), "Nothing is guaranteed, and it abstains on every image.");
  }
  if (policy.status === "drifted") {
    return notice("bad", b("Drifted. "), "This key’s recent images are unlike the calibration images. Nothing is guaranteed, and it abstains until they are alike again or an admin resets it.");
  }
  return ul({ class: "sentences" }, Object.values(policy.sentences).map((sentence) => li(emphasizeBounds(sentence))));
}

export function guaranteeCard(guarantee, policyName) {
  const policy = guarantee.policies[policyName];
  const isActive = policy.status === "active";
  return div(
    { class: "guarantee stack" },
    guarantee.demonstration && p(demonstrationMark()),
    guarantee.provisional && notice("warning", guarantee.provisional),
    sentenceList(policy),
    definitionList(
      ["Population", bdi(guarantee.population)],
      ["Unit", formatUnit(guarantee.unit)],
      policy.subgroups.length > 0 && ["Holds also within", bdi(policy.subgroups.join(", "))],
      isActive && ["Probability of a false guarantee (δ)", `At most ${formatExactPercent(policy.delta)}`],
      isActive && policy.delta_spent !== null && ["With repeated calibrations on the same data", `At most ${formatExactPercent(policy.delta_spent)}`],
      isActive && ["Images answered", `About ${formatEstimate(policy.coverage)} (an estimate)`],
      ["Certificate", [code(formatShortId(guarantee.certificate)), ", policy ", bdi(policyName)]],
    ),
    isActive && p({ class: "note" }, "These are long-run rates. They say nothing about any one image."),
  );
}
