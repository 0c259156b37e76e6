// The drift test on each API key's images.

import { post } from "../../api.js";
import { html } from "../../dom.js";
import { formatDateTime } from "../../format.js";
import { confirmAction } from "../../components/actions.js";
import { badge } from "../../components/badges.js";
import { field } from "../../components/fields.js";
import { gauge } from "../../components/gauge.js";
import { notice } from "../../components/notices.js";
import { panel, table } from "../../components/table.js";

const { a, bdi, button, code, div, input, p, small } = html;
const TITLE = "Drift by key";

function streamRow({ key, name, status, drifted_since, evidence }, deployment, onChanged) {
  async function resetStream() {
    const note = input({ name: "note", required: true, maxlength: 256, autofocus: true, autocomplete: "off" });
    const isChanged = await confirmAction({
      title: `Reset: key ${name ?? key}`,
      content: [
        p("It gets answers again at once. If its images are still unlike the calibration images, some are answered under bounds that may not hold, until it drifts again."),
        field("Reason", note, "For the audit log. Put no patient data in it."),
      ],
      confirmLabel: "Reset",
      onConfirm: () => post(`v1/admin/drift/${encodeURIComponent(key)}/reset`, { query: { deployment }, json: { note: note.value } }),
    });
    if (isChanged) onChanged();
  }

  const isDrifted = status === "drifted";
  return [
    [name && bdi(name), small(code(key))],
    isDrifted ? [badge("bad", "Drifted"), small(`Since ${formatDateTime(drifted_since)}`)] : badge("good", "No drift found"),
    [gauge(evidence, 1, isDrifted ? "bad" : ""), small(`${Math.round(100 * evidence)}%`)],
    isDrifted &&
      div(
        { class: "row" },
        a({ href: `#/site/${encodeURIComponent(key)}`, "data-focus": `certify ${key}` }, "Certify at this site"),
        button({ "data-focus": `reset ${key}`, onclick: resetStream }, "Reset…"),
      ),
  ];
}

export function streamsPanel({ deployment, has_drift_test, streams }, onChanged) {
  if (!has_drift_test) {
    return panel(TITLE, notice("warning", "This certificate has no drift test, so a change of stain or scanner may go unnoticed. Calibrate again from images to get one."));
  }
  const rows = streams.toSorted((first, second) => Boolean(second.drifted_since) - Boolean(first.drifted_since)).map((stream) => streamRow(stream, deployment, onChanged));
  return panel(
    TITLE,
    rows.length > 0 && table(TITLE, ["Key", "Status", "Evidence", "Actions"], rows),
    small(rows.length === 0 && "No images yet. ", "At 100% a key’s images are unlike the calibration images: it gets no bounds and abstains until the evidence is back at 0%."),
  );
}
