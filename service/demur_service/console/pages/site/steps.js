// One site sample as five steps, of which only the current one has a button.

import { post, request } from "../../api.js";
import { html, setChildrenKeepingFocus, skipUnchanged } from "../../dom.js";
import { formatCount, formatDateTime, formatExactPercent, formatQuantity } from "../../format.js";
import { confirmAction, createActionHandler } from "../../components/actions.js";
import { field, progress } from "../../components/fields.js";
import { guaranteeCard } from "../../components/guarantee.js";
import { convertToPercent, formatMessage } from "../../components/messages.js";
import { errorNotice, notice } from "../../components/notices.js";

const { a, b, bdi, button, div, form, h2, h3, input, li, ol, p, section, small } = html;
const STEP_TITLES = ["Sample", "Score", "Label", "Calibrate", "Activate"];
const STEP_BY_STATUS = { sampling: 0, failed: 0, sampled: 1, scoring: 1, labelling: 2, labelled: 3, calibrating: 3, certified: 4, activated: 5 };

export const isEnded = ({ status }) => status === "activated" || status === "cancelled";

const toDeploymentName = (text) => text.toLowerCase().replace(/[^a-z0-9]+/g, "-").replace(/^-|-$/g, "").slice(0, 63);

function formatSummary({ target, delta, created_at }, key) {
  const traffic = key ? ["the key ", bdi(key.name)] : "all keys";
  return [`${convertToPercent(target.join(", "))} at δ = ${formatExactPercent(delta)}, on `, traffic, `, since ${formatDateTime(created_at)}`];
}

/** What a completed step produced. */
function formatResults({ sampled_units, sampled_images, unit, labels, label_scope }) {
  const images = unit === "image" ? "" : `, ${formatQuantity(sampled_images, "image")}`;
  const scope = label_scope === "all" ? "" : `: only the ${label_scope.replace("_", " ")}`;
  return [
    `${formatQuantity(sampled_units, unit)}${images}`,
    labels && `${formatQuantity(labels.required, "label")} needed${scope}`,
    labels && `${formatQuantity(labels.labelled, "label")}${labels.unknown ? `, ${formatCount(labels.unknown)} unknown` : ""}`,
    "Certified",
  ];
}

function jobError({ job }) {
  if (job?.status !== "failed") return null;
  const lines = job.error.split("\n").map((line) => p({ class: "lines" }, formatMessage(convertToPercent(line))));
  const hint = job.error_code === "not_certifiable" && p(b("This attempt has spent its δ. Cancel the sample, and start another."));
  return errorNotice(div({ class: "stack" }, lines, hint));
}

/** `key` is the sampled API key, if any. `onChange()` runs after each action. */
export function samplePanel(initialSample, key, onChange) {
  const path = `v1/admin/site-samples/${initialSample.id}`;
  const [outlet, content] = [div(), div({ class: "stack" })];
  const deploymentName = input({
    name: "deployment",
    required: true,
    "data-focus": "deployment",
    value: key ? (key.deployment ?? toDeploymentName(key.name)) : initialSample.deployment,
  });

  const createStepHandler = (step, getQuery = () => ({})) =>
    createActionHandler(outlet, async () => {
      await post(`${path}/${step}`, { query: getQuery() });
      onChange();
    });
  const stepButton = (label, step) => div(button({ class: "primary", "data-focus": step, onclick: createStepHandler(step) }, label));

  function confirmCancel() {
    const onConfirm = () => request("DELETE", path).then(onChange);
    const text = p("Its images and labels cannot be used in another sample.");
    confirmAction({ title: "Cancel this sample?", content: text, confirmLabel: "Cancel the sample", onConfirm });
  }

  const CONTENT_BY_STATUS = {
    failed: ({ problem }) => errorNotice(formatMessage(problem)),
    sampling: ({ sampled_units, units, unit, closes_at }) => [
      progress(`Sampled ${formatCount(sampled_units)} of ${formatQuantity(units, unit)}`, sampled_units, units),
      p({ class: "note" }, closes_at ? `The last group is complete at ${formatDateTime(closes_at)}.` : `The site keeps sending its usual images${unit === "image" ? "" : ", each with its “group”"}. They count even while its responses abstain.`),
    ],
    sampled: () => [p("The sample is complete. Scoring fits the site’s input check, and queues the images that need a label."), stepButton("Score the sample", "score")],
    scoring: ({ job: { progress: { done, total } } }) => progress("Scoring", done, total),
    labelling: ({ labels, images_expire_at }) => [
      p(b(`${formatQuantity(labels.remaining, "label")} to go.`), ` Reviewers get these images first. Their pixels are stored until ${formatDateTime(images_expire_at)}.`),
      progress(`Labelled ${formatCount(labels.labelled)} of ${formatCount(labels.required)}`, labels.labelled, labels.required),
      div(button({ class: "primary", "data-focus": "review", onclick: () => (location.hash = "#/review") }, "Open the review queue")),
    ],
    labelled: ({ labels, job }) => [
      labels.unknown > 0 && notice("warning", `Each “Cannot tell” counts as an error of the model, and there are ${formatCount(labels.unknown)}.`),
      job?.error_code !== "not_certifiable" && [p("Every label is there."), stepButton("Calibrate", "calibrate")],
    ],
    calibrating: () => progress("Certifying"),
    certified: ({ certificate }, guarantee) => [
      guaranteeCard(guarantee, "default"),
      p(a({ href: `#/report/${certificate}` }, "Read the report")),
      form(
        { class: "stack", onsubmit: createStepHandler("activate", () => ({ deployment: deploymentName.value })) },
        div({ class: "fields" }, field("Deployment", deploymentName, key && "The site’s key moves to this deployment. Other keys are not affected.")),
        div(button({ class: "primary", "data-focus": "activate" }, "Activate")),
      ),
    ],
    activated: ({ activated_in }) =>
      notice("good", "Certified here. The deployment ", b(activated_in), " serves this certificate", key ? [" to the key ", bdi(key.name), "."] : "."),
  };

  const render = skipUnchanged((sample, guarantee) => {
    const [currentStep, results] = [STEP_BY_STATUS[sample.status], formatResults(sample)];
    const step = (title, index) =>
      li({ class: index < currentStep && "done", "aria-current": index === currentStep && "step" }, h3(title), index < currentStep && small(results[index]));
    setChildrenKeepingFocus(
      content,
      div(
        { class: "row between" },
        div(h2(bdi(sample.population)), small(formatSummary(sample, key))),
        !isEnded(sample) && button({ class: "quiet", "data-focus": "cancel", onclick: confirmCancel }, "Cancel the sample"),
      ),
      ol({ class: "steps" }, STEP_TITLES.map(step)),
      !isEnded(sample) && jobError(sample),
      CONTENT_BY_STATUS[sample.status](sample, guarantee),
    );
  });

  return { root: section({ class: "panel stack", "aria-label": initialSample.population, tabindex: -1 }, content, outlet), render };
}
