// One image's card: its preview, its decision, and its confidence against the threshold.

import { request, retryWhileBusy } from "../../api.js";
import { html, setChildren } from "../../dom.js";
import { formatConfidence, formatShortId } from "../../format.js";
import { badge, decisionMark, getDecisionClass } from "../../components/badges.js";
import { gauge } from "../../components/gauge.js";
import { showError } from "../../components/notices.js";
import { formatReason } from "../../components/reasons.js";

const { bdi, div, li, p, span } = html;
const PREVIEW_PX = 320;
// Other kinds of confidence are unbounded, so their gauge is scaled to the two numbers.
const SCALES = { softmax: [0.5, 1], "mc-dropout": [-0.25, 0] };

function confidenceGauge(confidence, threshold, kind, decisionClass) {
  const numbers = [confidence, threshold].filter(Number.isFinite);
  const range = SCALES[kind] ?? [0, 1.25 * Math.max(...numbers)];
  const [low, high] = [Math.min(...range, ...numbers), Math.max(...range, ...numbers)];
  const toFraction = (value) => (value === "all" ? 0 : (value - low) / (high - low || 1));
  return gauge(toFraction(confidence), threshold === null ? null : toFraction(threshold), decisionClass);
}

// An abstention has no threshold, which would give its label away.
function confidenceDetails({ decision, confidence, threshold }, { kind, labels }) {
  if (confidence === null) return null;
  const line = (name, value) => p({ class: "row between" }, span({ class: "note" }, name), span(value));
  return [
    confidenceGauge(confidence, threshold, kind, getDecisionClass(decision, labels)),
    line("Confidence", formatConfidence(confidence)),
    threshold !== null && line("Threshold", threshold === "all" ? "any" : formatConfidence(threshold)),
  ];
}

async function drawCanvas(blob) {
  const bitmap = await createImageBitmap(blob, { resizeWidth: PREVIEW_PX, resizeQuality: "high" });
  const canvas = html.canvas({ width: bitmap.width, height: bitmap.height });
  canvas.getContext("bitmaprenderer").transferFromImageBitmap(bitmap);
  return canvas;
}

/** The service converts what the browser cannot read, such as TIFF and DICOM. */
const loadPreview = (file, isVisible) =>
  drawCanvas(file)
    .catch(async () => drawCanvas(await retryWhileBusy(() => request("POST", "v1/previews", { body: file }), isVisible)))
    .catch(() => span({ class: "note" }, "No preview"));

export function tile(file) {
  const preview = div({ class: "preview" });
  const result = div({ class: "result" });
  const origin = p({ class: "note origin" });
  const name = p({ class: "name note", title: file.name }, bdi(file.name));
  const root = li({ class: "tile" }, preview, result, origin, name);
  let guarantee;
  return {
    root,
    showWaiting() {
      setChildren(preview);
      setChildren(result, p({ class: "note" }, "Waiting…"));
    },
    showDecision(decision, description) {
      guarantee = decision.guarantee;
      setChildren(
        result,
        decisionMark(decision.decision, description.labels),
        confidenceDetails(decision, description),
        decision.abstained && p({ class: "note" }, formatReason(decision.reason)),
      );
      // Only now, so that the browser decodes nothing that the service found too large.
      loadPreview(file, () => root.isConnected).then((content) => setChildren(preview, content));
    },
    showError(problem, onRetry) {
      setChildren(preview, badge("bad", "Not decided"));
      showError(result, problem, onRetry);
    },
    /** Say so if the guarantee on the page is not the one under which this was decided. */
    compareGuarantee(certificate, policy) {
      if (!guarantee) return;
      const isOther = guarantee.certificate !== certificate || guarantee.policy !== policy;
      const mark = guarantee.demonstration ? ", a demonstration" : "";
      setChildren(origin, isOther && `Under another guarantee: ${formatShortId(guarantee.certificate)}, ${guarantee.policy}${mark}`);
    },
  };
}
