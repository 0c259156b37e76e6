// A certificate beside the one being served.

import { html } from "../../dom.js";
import { formatConfidence, formatCount, formatEstimate, formatExactPercent, formatQuantity, formatShortId } from "../../format.js";
import { badge, demonstrationMark, provisionalMark } from "../../components/badges.js";
import { emphasizeBounds, formatUnit } from "../../components/guarantee.js";
import { notice } from "../../components/notices.js";
import { table } from "../../components/table.js";

const { a, bdi, button, code, div, p, small } = html;

function formatDataSize({ certificate: { data, unit, labels } }) {
  const groups = unit === "image" ? "" : ` of ${formatQuantity(data.units, unit)}`;
  const labelled = data.positives === null ? `labels of the ${data.label_scope.replace("_", " ")} only` : `${formatCount(data.positives)} ${labels[1]}`;
  return `${formatCount(data.cases)}${groups}; ${labelled}`;
}

function formatDeltaSpent({ certificate: { delta_spent: { total, attempts } } }) {
  return `${formatExactPercent(total)}, over ${formatQuantity(attempts, "attempt")}`;
}

function thresholdLines({ certificate, guarantee }, name) {
  const { negative, positive } = certificate.policies[name].thresholds;
  return [negative, positive].map((threshold, classIndex) =>
    p(bdi(guarantee.labels[classIndex]), threshold === "all" ? ": always answered" : `: from ${formatConfidence(threshold)}`),
  );
}

/** `[heading, cell of a certificate]` for one policy, which a certificate may lack. */
function policyRows(name, columns, metrics, isNamed) {
  const bounded = metrics.filter(({ metric }) => columns.some(({ guarantee }) => guarantee.policies[name]?.sentences?.[metric]));
  const policies = columns.filter(({ guarantee }) => Object.hasOwn(guarantee.policies, name)).map(({ guarantee }) => guarantee.policies[name]);
  const rows = [
    policies.some(({ status }) => status !== "active") && [
      "State",
      (_, { status }) => (status === "active" ? "Not suspended" : badge("bad", "Suspended")),
    ],
    columns.some(({ guarantee }) => guarantee.provisional) && [
      "Provisional",
      ({ guarantee }, { delta }) => (guarantee.provisional ? provisionalMark(delta) : small("No")),
    ],
    ...bounded.map(({ metric, title }) => [title, (_, { sentences }) => (sentences[metric] ? emphasizeBounds(sentences[metric]) : small("Not guaranteed"))]),
    policies.some(({ subgroups }) => subgroups.length) && [
      "Holds also within",
      (_, { subgroups }) => (subgroups.length ? bdi(subgroups.join(", ")) : small("No subgroups")),
    ],
    ["Images answered, an estimate", (_, { coverage }) => formatEstimate(coverage)],
    ["Thresholds", (column) => thresholdLines(column, name)],
    ["Probability of a false guarantee (δ)", (_, { delta }) => `At most ${formatExactPercent(delta)}`],
  ];
  return rows.filter(Boolean).map(([heading, cell]) => [
    [heading, isNamed && small("policy ", bdi(name))],
    (column) => (Object.hasOwn(column.guarantee.policies, name) ? cell(column, column.guarantee.policies[name]) : small("No such policy")),
  ]);
}

/** What to know before serving a certificate instead of `served`. */
export function activationWarnings({ certificate }, served) {
  const { delta_spent: { total, attempts }, policies, data } = certificate;
  const [{ delta }] = Object.values(policies);
  const missingPolicies = Object.keys(served?.certificate.policies ?? {}).filter((name) => !Object.hasOwn(policies, name));
  return [
    attempts > Object.keys(policies).length &&
      `This data has been calibrated on ${formatCount(attempts)} times. Picking among attempts that were planned beforehand ` +
        `makes δ ${formatExactPercent(total)}, not ${formatExactPercent(delta)}. Targets chosen after seeing a result need fresh data.`,
    !data.training_overlap_checked && "The data could not be checked against the model’s training images.",
    missingPolicies.length > 0 && `Requests for a policy that this certificate lacks will be refused: ${missingPolicies.join(", ")}.`,
  ].map((text) => text && notice("warning", text));
}

/** A row whose second cell reads "The same" if it equals the first, so that differences stand out. */
function comparisonRow(heading, contents) {
  const [first, second] = contents.map((content) => div(content));
  return [heading, first, ...(second ? [first.isEqualNode(second) ? small("The same") : second] : [])];
}

export function comparison(selected, served, metrics, createActivateHandler) {
  const { id, model } = selected.certificate;
  const isServed = id === served?.certificate.id;
  const columns = isServed || !served ? [selected] : [selected, served];
  const names = new Set(columns.flatMap(({ guarantee }) => Object.keys(guarantee.policies)));
  const rows = [
    ["Certificate", ({ certificate }) => [p(code(formatShortId(certificate.id))), certificate.demonstration && demonstrationMark()]],
    ...[...names].flatMap((name) => policyRows(name, columns, metrics, names.size > 1)),
    ["δ spent on this data", formatDeltaSpent],
    ["Unit", ({ certificate }) => formatUnit(certificate.unit)],
    ["Population", ({ certificate }) => bdi(certificate.population)],
    ["Calibration images", formatDataSize],
    ["Model", ({ certificate }) => (certificate.model ? code(formatShortId(certificate.model)) : "None, so it cannot be served")],
  ];
  const headings = ["Item", isServed ? "Served" : "Candidate", "Served"].slice(0, columns.length + 1);
  return [
    activationWarnings(selected, served),
    div({ class: "comparison" }, table("Comparison", headings, rows.map(([heading, cell]) => comparisonRow(heading, columns.map(cell))))),
    div(
      { class: "row" },
      isServed ? badge("good", "Served") : model && button({ class: "primary", onclick: createActivateHandler(id, "Activate") }, "Activate the candidate"),
      a({ href: `#/report/${id}` }, "Read its report"),
      a({ href: "#/calibrate" }, "Close"),
    ),
  ];
}
