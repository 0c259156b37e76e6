// One guarantee: its status, the audit's evidence against it, the traffic indicators, and past suspensions.

import { post } from "../../api.js";
import { html } from "../../dom.js";
import { formatApproximate, formatCount, formatDateTime, formatEstimate, formatExactPercent, formatIdentifier, formatQuantity, formatShortId } from "../../format.js";
import { confirmAction } from "../../components/actions.js";
import { badge } from "../../components/badges.js";
import { field } from "../../components/fields.js";
import { gauge } from "../../components/gauge.js";
import { formatMessage } from "../../components/messages.js";
import { notice } from "../../components/notices.js";
import { table } from "../../components/table.js";

const { a, b, bdi, button, code, div, h2, h3, input, p, section, small, span } = html;
const INDICATOR_NAMES = {
  abstained: "Abstained",
  turned_away: "Rejected by an input check",
  called_positive: "Given the positive label",
  less_sure: "Among the less confident",
};
const INDICATOR_BADGES = { too_few_cases: ["plain", "Too few images"], steady: ["good", "Steady"], shifted: ["warning", "Shifted"] };
const SUSPEND = { route: "suspend", verb: "Suspend", effect: "Every image under this policy is then handed to a person, until you resume it." };
const RESUME = {
  route: "resume",
  verb: "Resume",
  effect: "It answers again with the same thresholds, and the audit starts again from no evidence. If the images have changed, calibrate again instead.",
};
const RESUME_MONITORING = {
  route: "resume",
  verb: "Resume monitoring",
  effect: "The audit starts again from no evidence, with the settings as they are now. Remove the cause first, or it will pause again.",
};

function targetRow({ target, subgroup, tolerance, trials, failure_rate, evidence, paused }, titles) {
  const [, metric, prevalence] = target.match(/^([a-z]+)\S*(.*)/);
  return [
    [titles[metric], prevalence && small(prevalence), subgroup && small(bdi(subgroup))],
    formatExactPercent(tolerance),
    failure_rate === null ? small("None audited yet") : [formatEstimate(failure_rate), small(`of ${formatCount(trials)}`)],
    paused ? badge("warning", "Paused") : formatApproximate(evidence),
  ];
}

function auditSection({ evidence, alarm_at, units, targets, unknown_cases, withdrawn_labels }, titles) {
  return div(
    { class: "stack" },
    h3("Audit of true labels"),
    div(
      { class: "evidence" },
      p({ class: "row between" }, span("Evidence against the guarantee: ", b(formatApproximate(evidence))), small(`It is suspended at ${formatApproximate(alarm_at)}`)),
      // Evidence multiplies, so the scale is logarithmic.
      gauge(Math.log(evidence) / Math.log(alarm_at), 1, evidence < alarm_at ? "" : "bad"),
      small(`From ${formatQuantity(units, "audited sample")}. 1 or less is no evidence, which does not prove the guarantee.`),
    ),
    table("Targets", ["Target", "Failures allowed", "Failures seen", "Evidence"], targets.map((target) => targetRow(target, titles))),
    unknown_cases > 0 &&
      small(
        `Counted in the model’s favour, since no one could tell: ${formatQuantity(unknown_cases, "image")}. `,
        a({ href: "#/review/unknown", "data-focus": "unknown" }, "Label again"),
      ),
    withdrawn_labels > 0 && small(`Withdrawn or corrected: ${formatQuantity(withdrawn_labels, "label")}. The audit log keeps every version.`),
  );
}

function indicatorSection({ status, cases: imageCount, signs }) {
  const row = ({ name, expected, observed, drifted }) => [
    INDICATOR_NAMES[name] ?? name,
    formatEstimate(expected),
    div({ class: "row" }, formatEstimate(observed), drifted && badge("warning", "Shifted")),
  ];
  return div(
    { class: "stack" },
    div({ class: "row" }, h3("Traffic indicators"), badge(...INDICATOR_BADGES[status])),
    signs.length > 0 && table("Traffic indicators", ["Fraction of images", "In calibration", "Now"], signs.map(row)),
    small(imageCount > 0 && `From the latest ${formatQuantity(imageCount, "image")}, without labels. `, "A shift is a hint that changes no answer: another mix of cases causes it too."),
  );
}

function historySection(history) {
  const row = ({ at, actor, action, note }) => [formatDateTime(at), formatIdentifier(action), actor === "monitor" ? "The audit" : ["Key ", code(actor)], bdi(note)];
  return div({ class: "stack history" }, h3("Suspensions and resumptions"), table("Suspensions and resumptions", ["Time", "Event", "By", "Note"], history.map(row)));
}

function suspensionNotice({ actor, at, cause, inherited_from }) {
  return notice(
    "bad",
    b(`Suspended by ${actor === "monitor" ? "the audit" : "an admin"}, ${formatDateTime(at)}. `),
    "It abstains on every image.\nCause: ",
    bdi(cause),
    inherited_from && ["\nInherited from the policy ", bdi(inherited_from.policy), " of certificate ", code(formatShortId(inherited_from.certificate)), "."],
  );
}

const pauseNotice = ({ detail, until }) =>
  notice("warning", b(`Monitoring is paused${until ? ` until ${formatDateTime(until)}` : ""}. `), "The policy still answers, but the audit cannot suspend it on the paused targets.\n", formatMessage(detail));

const isLimitRaised = ({ size_limit, largest_group }) => size_limit > largest_group;

function statusNotices(status, auditRate, unit) {
  const { suspension, pauses, waiting_cases, unlabelled_cases, unlabelled_since, group_open_until, ungrouped_cases, ignored_labels } = status;
  return [
    suspension ? suspensionNotice(suspension) : pauses.map(pauseNotice),
    isLimitRaised(status) &&
      notice(
        "warning",
        `A group of ${formatQuantity(status.max_group_size, "image")} raised the size limit to ${formatCount(status.size_limit)}, so the audit is slow on small groups. `,
        "If no such group will come again, resume monitoring.",
      ),
    auditRate === 0 && notice("warning", "The audit rate is 0, so a false guarantee would go unnoticed."),
    unlabelled_cases > 0 &&
      notice(
        "warning",
        `The audit waits for the labels of ${formatQuantity(unlabelled_cases, "sampled image")}, and has seen nothing since ${formatDateTime(unlabelled_since)}. `,
        a({ href: "#/review", "data-focus": "review" }, "Review them"),
      ),
    ignored_labels > 0 && notice("warning", `Ignored: ${formatQuantity(ignored_labels, "label")} from client keys that are not trusted. See “Labels from client keys” below.`),
    group_open_until &&
      notice("warning", `A sampled group stays open until ${formatDateTime(group_open_until)}. Until then the audit cannot see ${formatQuantity(waiting_cases, "sampled image")}, labelled or not.`),
    ungrouped_cases > 0 && notice("warning", `Left out of the audit, since they name no ${unit}: ${formatQuantity(ungrouped_cases, "sampled image")}.`),
  ];
}

export function statusPanel(certificate, status, guarantee, auditRate, onChanged) {
  const { policy } = status;
  const isSuspended = status.status === "suspended";
  const isPaused = !isSuspended && status.monitoring === "paused";

  function actionButton({ route, verb, effect }) {
    async function onclick() {
      const note = input({ name: "note", required: true, maxlength: 256, autofocus: true, autocomplete: "off" });
      const isChanged = await confirmAction({
        title: `${verb}: policy ${policy}`,
        content: [p(effect), field("Reason", note, "For the audit log. Put no patient data in it.")],
        confirmLabel: verb,
        onConfirm: () => post(`v1/admin/guarantees/${certificate}/${encodeURIComponent(policy)}/${route}`, { json: { note: note.value } }),
      });
      if (isChanged) onChanged();
    }

    return button({ class: isSuspended && "primary", "data-focus": `${route} ${policy}`, onclick }, `${verb}…`);
  }

  return section(
    { class: "panel stack", "aria-label": `Policy ${policy}` },
    div(
      { class: "row between" },
      div(
        { class: "row" },
        h2("Policy ", bdi(policy)),
        isSuspended ? badge("bad", "Suspended") : badge("good", "Active"),
        !isSuspended && status.drifted_keys.length > 0 && badge("bad", `Drifted for ${formatQuantity(status.drifted_keys.length, "key")}`),
        isPaused && badge("warning", "Monitoring paused"),
        small("Certificate ", code(formatShortId(certificate))),
      ),
      div({ class: "row" }, !isSuspended && (isPaused || isLimitRaised(status)) && actionButton(RESUME_MONITORING), actionButton(isSuspended ? RESUME : SUSPEND)),
    ),
    statusNotices(status, auditRate, guarantee.unit),
    div({ class: "halves" }, auditSection(status, guarantee.titles), indicatorSection(status.drift)),
    status.history.length > 0 && historySection(status.history),
  );
}
