// One queued image, and the controls that label it. Nothing here reveals the model's answer.

import { html } from "../../dom.js";
import { formatCount, formatDateTime } from "../../format.js";
import { loadInto } from "../../components/actions.js";
import { loadImage } from "../../components/authenticated-image.js";
import { decisionMark } from "../../components/badges.js";
import { field, selectInput } from "../../components/fields.js";

const { a, b, bdi, button, code, div, form, kbd, p, small, span } = html;
const UNKNOWN = "unknown";
const UNLISTED = "unlisted";
/** A label sooner than this after an image appears is a repeated key press, meant for the previous image. */
const MIN_DISPLAY_MS = 400;
/** The service downscales larger images to this. */
const MAX_STORED_SIDE_PX = 1024;

export const itemName = ({ reference, id }) => (reference ? bdi(reference) : code(id.slice(-12)));
export const labelMark = (label, labels) => (label === UNKNOWN ? span("Cannot tell") : decisionMark(label, labels));

function missingImageView({ reference, viewer_url }) {
  const hint = reference
    ? `Its image is not stored here. ${viewer_url ? "Open it in your viewer." : "Look it up by this reference."}`
    : "Neither its image nor a reference is stored, so the only possible label is “Cannot tell”. An admin can have images stored, under Watch.";
  return div({ class: "empty" }, reference && p({ class: "reference" }, b(bdi(reference))), p(hint));
}

/** Resolves to the `img`, or to null if none is stored or it has expired. */
async function loadItemImage({ image_url }) {
  try {
    return image_url && (await loadImage(image_url.slice(1), "The image to label"));
  } catch (problem) {
    if (problem.code === "unknown_image") return null;
    throw problem;
  }
}

function subgroupSelect(column, item) {
  const options = item.subgroup_values[column].map((value) => [value, value === UNLISTED ? "None of these" : value]);
  const select = selectInput({ required: true }, [["", "Choose…"], ...options]);
  select.value = item.subgroups[column] ?? "";
  return select;
}

/** `onLabel(label, subgroups)` is called only once the image has been displayed for MIN_DISPLAY_MS. */
export function itemView(item, onLabel) {
  const selects = new Map(item.subgroup_columns.map((column) => [column, subgroupSelect(column, item)]));
  const sizeNote = small({ hidden: true }, `Images over ${formatCount(MAX_STORED_SIDE_PX)} pixels a side are stored downscaled.`);
  const buttons = [[item.labels[0], "1"], [item.labels[1], "2"], [UNKNOWN, "0"]].map(([label, key]) =>
    button(
      { value: label, disabled: true, "aria-keyshortcuts": key, "aria-pressed": String(label === item.label) },
      kbd({ "aria-hidden": "true" }, key),
      labelMark(label, item.labels),
    ),
  );

  const stage = loadInto(div({ class: "stage" }), "Loading the image…", async () => {
    const image = await loadItemImage(item);
    sizeNote.hidden = !image || Math.max(image.naturalWidth, image.naturalHeight) < MAX_STORED_SIDE_PX;
    setTimeout(() => {
      for (const control of buttons) control.disabled = !(image || item.reference || control.value === UNKNOWN);
    }, MIN_DISPLAY_MS);
    return image ?? missingImageView(item);
  });

  function onsubmit(event) {
    event.preventDefault();
    onLabel(event.submitter.value, Object.fromEntries([...selects].map(([column, select]) => [column, select.value])));
  }

  // Enter would submit the first label. Leaving the field instead enables the shortcuts.
  function onkeydown(event) {
    if (event.key !== "Enter" || !event.target.matches("select")) return;
    event.preventDefault();
    (selects.values().find((select) => !select.value) ?? event.target.closest("[tabindex]")).focus();
  }

  const viewerLink = { href: item.viewer_url, target: "_blank", rel: "noopener noreferrer", "aria-keyshortcuts": "V", "data-focus": "V" };
  return form(
    { class: "stack", onsubmit, onkeydown },
    div(
      { class: "row between" },
      p(b({ class: "item-name" }, itemName(item)), " ", small(formatDateTime(item.at))),
      item.viewer_url && a(viewerLink, "Open in the viewer"),
    ),
    stage,
    sizeNote,
    selects.size > 0 && div({ class: "fields" }, [...selects].map(([column, select]) => field(column, select))),
    div({ class: "answers" }, buttons),
  );
}
