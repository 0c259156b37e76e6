// The form that starts a calibration. Its controls are named as the API's parameters are.

import { html, setChildren } from "../../dom.js";
import { formatShortId } from "../../format.js";
import { createActionHandler } from "../../components/actions.js";
import { dropZone } from "../../components/drop-zone.js";
import { checkbox, field, selectInput, setOptions } from "../../components/fields.js";
import { errorNotice } from "../../components/notices.js";
import { upload } from "../../components/uploads.js";
import { columnFields } from "./columns.js";
import { explorationPanel } from "./exploration.js";
import { targetRows } from "./targets.js";
import { unitFields } from "./unit.js";

const { b, bdi, button, code, details, div, form, input, p, summary, textarea } = html;
const toOptions = (names) => names.map((name) => [name, name]);
const isArchive = (file) => /\.zip$/i.test(file.name);
const isSameFile = (first, second) => ["name", "size", "lastModified"].every((key) => first[key] === second[key]);

export function calibrationForm(onStarted) {
  const [targets, unit] = [targetRows(() => setChildren(targetStatus)), unitFields()];
  const columns = columnFields();
  const [outlet, fileStatus] = [div(), p({ role: "status" })];
  const [model, best] = [selectInput({ name: "model" }, []), selectInput({ name: "best" }, [])];
  const policies = textarea({ name: "policy", rows: 2, placeholder: "screen: fnr<=1%, coverage>=60%" });
  const subgroups = input({ name: "subgroup", placeholder: "site, scanner" });
  const [exploreButton, calibrateButton] = [button("Explore trade-offs"), button({ class: "primary" }, "Calibrate")];
  const titleByMetric = new Map();
  const getMetricTitle = (metric) => titleByMetric.get(metric);
  const targetStatus = p({ class: "note", role: "status" });
  const exploration = explorationPanel(getMetricTitle, (boundByMetric) => {
    targets.setTargets(boundByMetric);
    setChildren(targetStatus, "The targets above are set to these.");
    calibrateButton.focus();
  });
  let file;

  const zone = dropZone({
    prompt: "Drop a score table or a zip of labelled images",
    hint: "CSV, TSV, xlsx or Parquet; or a zip with one directory for each label.",
    limitHint: "Pack images in a zip.",
    onFiles([newFile]) {
      if (file && !isSameFile(newFile, file)) {
        exploration.clear();
        setChildren(targetStatus);
        unit.reset(); // It was a statement about the previous file.
      }
      file = newFile;
      columns.setEnabled(!isArchive(file));
      setChildren(fileStatus, isArchive(file) ? "Labelled images: " : "Score table: ", b(bdi(file.name)));
      setChildren(outlet);
    },
  });

  function buildBody() {
    const body = new FormData(root);
    const lists = { target: targets.getTargets(), policy: policies.value.split("\n"), subgroup: subgroups.value.split(",") };
    for (const [name, values] of Object.entries(lists)) {
      body.delete(name);
      for (const value of values) body.append(name, value.trim());
    }
    body.set("delta", `${body.get("delta")}%`);
    unit.setParameter(body);
    return body;
  }

  async function exploreTradeOffs(body) {
    if (isArchive(file)) {
      setChildren(outlet, errorNotice("Exploring needs a score table. Make one from the images with ", code("demur score"), "."));
      return;
    }
    const exploredFile = file;
    setChildren(targetStatus);
    body.delete("model"); // An exploration scores no images, and its route rejects the field.
    body.append("scores", file, "upload");
    // Another unit would give another pilot, and leave rows that were seen among the remaining ones.
    unit.setLocked(true);
    try {
      const result = await upload(outlet, "v1/admin/explorations", { body }, "Simulating calibrations on the pilot…");
      if (isSameFile(file, exploredFile)) exploration.render(result, file.name);
    } finally {
      unit.setLocked(exploration.getRemainingTable() !== null);
    }
  }

  async function startCalibration(body) {
    const { name } = file;
    body.append(isArchive(file) ? "images" : "scores", exploration.getRemainingTable() ?? file, "upload");
    body.set("charts", "true");
    await upload(outlet, "v1/admin/calibrations", { body });
    setChildren(outlet, p({ class: "note", role: "status" }, "Submitted ", bdi(name), ". Follow it under Jobs."));
    onStarted();
  }

  const onsubmit = createActionHandler(outlet, async ({ submitter }) => {
    if (file) return (submitter === exploreButton ? exploreTradeOffs : startCalibration)(buildBody());
    setChildren(outlet, errorNotice("Choose a score table or a zip of labelled images first."));
    zone.focus();
  });

  const options = div(
    { class: "fields" },
    field("δ, in percent", input({ name: "delta", type: "number", value: 0.5, min: 1e-7, max: 50, step: "any", required: true }), "The highest probability of a false guarantee."),
    field("Subgroup columns", subgroups, "Targets hold for each value too."),
    field(
      "Site column, for an unseen site",
      input({ name: "strictest_site", placeholder: "site" }),
      "A provisional certificate from the strictest of m sites. δ grows by 1/(m + 1).",
    ),
    field("Prevalence", input({ name: "prevalence", placeholder: "5%, or 2%..10%" }), "If real use differs from this data."),
    field("Find the best bound on", best, "With one target: coverage."),
    field("Model", model, "The one that scores the images."),
    field("Method", selectInput({ name: "method" }, toOptions(["demur", "dichotomy", "grid", "hoeffding"]))),
    field("Kind of confidence", selectInput({ name: "kind" }, [["", "As the table says"], ...toOptions(["softmax", "mc-dropout", "margin", "score"])])),
  );
  const moreOptions = details(
    summary("More options"),
    div(
      { class: "stack" },
      options,
      field("Further policies", policies, "One a line, each with thresholds of its own."),
      checkbox("Mark as a demonstration, not for clinical use", { name: "demonstration", value: "true" }),
    ),
  );
  moreOptions.addEventListener("invalid", () => (moreOptions.open = true), { capture: true });

  const root = form(
    // An accidental Enter in a field must neither spend δ nor set a pilot aside.
    { class: "stack", onsubmit, onkeydown: (event) => event.key === "Enter" && event.target.matches("input:not([type=file]), select") && event.preventDefault() },
    zone.root,
    fileStatus,
    columns.root,
    unit.root,
    targets.root,
    field(
      "Population",
      input({ name: "population", maxlength: 2000, placeholder: "Colorectal resections, one scanner, 2026" }),
      "What the data was sampled from. It is shown with every decision.",
    ),
    moreOptions,
    exploration.root,
    targetStatus,
    div({ class: "row" }, exploreButton, calibrateButton, p({ class: "note" }, "Nothing is served until you activate it.")),
    outlet,
    p(
      { class: "note" },
      b("Each calibration on the same data spends δ, "),
      "even one that is refused, and the certificate states the total. Exploring spends none: " +
        "it sets a quarter of the rows aside as a pilot, and you calibrate once on the rest.",
    ),
  );

  return {
    root,
    getMetricTitle,
    setMetrics(metrics) {
      for (const { metric, title } of metrics) titleByMetric.set(metric, title);
      targets.setMetrics(metrics);
      const errorMetrics = metrics.filter(({ metric }) => metric !== "coverage");
      setOptions(best, [["", "Nothing"], ...errorMetrics.map(({ metric, title }) => [metric, title])]);
    },
    setModels(models) {
      const toOption = ({ fingerprint, labels }) => [fingerprint, `${formatShortId(fingerprint)} (${labels.join(", ")})`];
      setOptions(model, [["", "The one being served"], ...models.map(toOption)]);
    },
  };
}
