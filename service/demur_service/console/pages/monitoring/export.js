// The download of the audited images as a score table.

import { getBlob } from "../../api.js";
import { html, saveBlob } from "../../dom.js";
import { formatShortId } from "../../format.js";
import { confirmAction, createActionHandler } from "../../components/actions.js";

const { a, button, div, p } = html;

async function downloadScores(certificate, countsUnlabelledAsWrong) {
  const query = { certificate, unlabelled_as_wrong: countsUnlabelledAsWrong };
  const suffix = countsUnlabelledAsWrong ? "-unlabelled-as-errors" : "";
  saveBlob(await getBlob("v1/admin/watch/scores", { query }), `audited-images-${formatShortId(certificate)}${suffix}.csv`);
}

/** Offer the two valid ways past missing labels: label the images, or count them as errors. */
function confirmMissingLabels(certificate, problem) {
  const onclick = (event) => event.target.closest("dialog").close();
  return confirmAction({
    title: problem.message.split(",")[0],
    content: [
      p("They wait for review, or were labelled “Cannot tell”. Leaving them out would bias the table."),
      p(a({ href: "#/review/unknown", onclick }, "Label them in Review"), ", and download again."),
      p("Or count them as the model’s errors. The bounds are then more conservative, and the table cannot certify the miss rate, a stated prevalence or subgroups."),
    ],
    confirmLabel: "Count as errors and download",
    onConfirm: () => downloadScores(certificate, true),
  });
}

/** `getCertificate()` returns the id of the certificate whose model's images are exported. */
export function exportControl(getCertificate) {
  const outlet = div();
  const onclick = createActionHandler(outlet, async () => {
    try {
      await downloadScores(getCertificate(), false);
    } catch (problem) {
      if (problem.code !== "labels_missing") throw problem;
      await confirmMissingLabels(getCertificate(), problem);
    }
  });
  return div(p({ class: "note" }, button({ class: "link", onclick }, "Download the audited images"), " as a score table, to calibrate again."), outlet);
}
