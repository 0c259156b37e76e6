// The design of a site sample, which cannot change once it has started.

import { get, patch, post, session } from "../../api.js";
import { html, setChildren } from "../../dom.js";
import { formatApproximate } from "../../format.js";
import { createActionHandler } from "../../components/actions.js";
import { checkbox, field, selectInput, setOptions } from "../../components/fields.js";
import { targetRows } from "../calibrate/targets.js";

const { button, div, form, input, p, span } = html;
const DAY_S = 86_400;
const DEFAULT_RETENTION_S = 30 * DAY_S;
const ALL_KEYS = "*";
const UNIT_OPTIONS = [
  ["", "Choose…"],
  ["patient", "Patients, sent as “group”"],
  ["image", "Images, one per patient"],
];

/** `onStart()` runs once a sample has started. */
export function sampleForm(onStart) {
  const key = selectInput({ name: "key", required: true }, []);
  const population = input({ name: "population", required: true, maxlength: 2000, placeholder: "H&E tiles of the north laboratory" });
  const unit = selectInput({ name: "unit", required: true }, UNIT_OPTIONS);
  const units = input({ name: "units", type: "number", required: true, min: 1, max: 20_000, value: 1000 });
  const rate = input({ name: "rate", type: "number", required: true, min: 0.0001, max: 100, step: "any", value: 100 });
  const delta = input({ name: "delta", type: "number", required: true, min: 0.0001, max: 50, step: "any", value: 0.5 });
  const targets = targetRows(() => {});
  const labelAll = checkbox("Label every sampled image, even if the targets need only one predicted class", {});
  const consentText = span();
  const consent = checkbox(consentText, { required: true });
  const outlet = div();
  let [hasMetrics, keyById] = [false, new Map()];

  const onsubmit = createActionHandler(outlet, async () => {
    const json = {
      key: key.value === ALL_KEYS ? null : key.value,
      population: population.value,
      target: targets.getTargets(),
      delta: delta.valueAsNumber / 100,
      unit: unit.value,
      units: units.valueAsNumber,
      rate: rate.valueAsNumber / 100,
      label_all: labelAll.control.checked,
      store_images: consent.control.checked,
    };
    // A bound key determines the deployment, whichever one the header shows.
    const query = { deployment: keyById.get(key.value)?.deployment ?? session.deployment };
    const start = () => post("v1/admin/site-samples", { query, json });
    await start().catch(async (problem) => {
      // The service checks this last, so that an invalid form does not turn storage on.
      if (problem.code !== "images_not_stored") throw problem;
      await patch("v1/admin/watch/settings", { json: { keep_images_s: DEFAULT_RETENTION_S } });
      await start();
    });
    consent.control.checked = false;
    onStart();
  });

  return {
    root: form(
      { class: "stack", onsubmit },
      p({ class: "note" }, "The targets and the sample size are fixed now, before anyone sees a label. That makes the guarantee exact."),
      div({ class: "fields" }, field("Traffic", key), field("Population", population, "Every response will show it.")),
      targets.root,
      div(
        { class: "fields" },
        field("Unit of independence", unit, "Tiles of one patient are not independent."),
        field("Sample size", units, "In those units. Up to a fifth fits the site’s input check, and needs no label."),
        field("Sampling rate, in percent", rate, "Lower it to spread the sample over more days."),
        field("δ, in percent", delta, "The probability of a false guarantee."),
      ),
      labelAll,
      consent,
      outlet,
      div(button({ class: "primary" }, "Start sampling")),
    ),
    /** List the active client keys, and select `keyId` if it is among them. */
    async load(keys, keyId) {
      const [settings, metrics] = await Promise.all([get("v1/admin/watch/settings"), hasMetrics || get("v1/admin/targets")]);
      if (!hasMetrics) targets.setMetrics(metrics.targets);
      hasMetrics = true;
      const keepImagesS = settings.keep_images_s;
      const clientKeys = keys.filter(({ role, status }) => role === "client" && status === "active");
      keyById = new Map(clientKeys.map((each) => [each.id, each]));
      const keyOptions = clientKeys.map(({ id, name }) => [id, `The key “${name}” (${id})`]);
      setOptions(key, [["", "Choose…"], ...keyOptions, [ALL_KEYS, "All keys of this deployment"]]);
      if (keyById.has(keyId)) key.value = keyId;
      const days = formatApproximate((keepImagesS || DEFAULT_RETENTION_S) / DAY_S);
      const scope = keepImagesS ? "" : ", and of all other images queued for review,";
      setChildren(consentText, `Store the pixels of the sampled images${scope} for ${days} days`);
    },
  };
}
