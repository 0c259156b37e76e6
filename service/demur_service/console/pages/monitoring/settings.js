// The monitoring settings, in percent, hours and days.

import { get, patch } from "../../api.js";
import { html, setChildren } from "../../dom.js";
import { formatCount, formatQuantity } from "../../format.js";
import { confirmAction, createActionHandler } from "../../components/actions.js";
import { field } from "../../components/fields.js";
import { notice } from "../../components/notices.js";

const { b, button, div, form, input, p } = html;
const roundToDigits = (number, digitCount = 12) => Number(number.toPrecision(digitCount));

/** `unit` is the API's value for an input of 1. */
function numberSetting(name, label, hint, { min, max, unit = 1, isInteger = false }) {
  const control = input({ name, type: "number", required: true, min, max, step: isInteger && unit === 1 ? 1 : "any" });
  const getValue = () => (isInteger ? Math.round : roundToDigits)(control.valueAsNumber * unit);
  const formatValue = (value) => String(roundToDigits(value / unit, unit > 1 ? 4 : 12));
  return { control, root: field(label, control, hint), getValue, formatValue };
}

function urlSetting(name, label, hint) {
  const control = input({ name, maxlength: 2000, placeholder: "https://viewer.example/case/{reference}" });
  return { control, root: field(label, control, hint), getValue: () => control.value.trim() || null, formatValue: (value) => value ?? "" };
}

/** Run `save()`, after a confirmation if `changes` would delete images. Resolves to their count, or to null if cancelled. */
async function saveConfirmingDeletion(changes, save) {
  const { keep_images_s } = changes;
  const { stored, expiring = 0 } = keep_images_s === undefined ? {} : await get("v1/admin/watch/images", { query: { keep_images_s } });
  if (!expiring) {
    await save();
    return 0;
  }
  const isSaved = await confirmAction({
    title: `Delete ${formatQuantity(expiring, "stored image")}?`,
    content: [
      p(`The shorter retention also applies to the images that are stored now. It deletes ${formatCount(expiring)} of ${formatCount(stored)} at once. `, b("This cannot be undone.")),
      p("Images that still wait for a label can then be seen only in your own viewer."),
    ],
    confirmLabel: "Delete and save",
    onConfirm: save,
  });
  return isSaved ? expiring : null;
}

export function settingsForm(onSaved) {
  const outlet = div({ role: "status" });
  const settings = [
    numberSetting("audit_rate", "Sampled for audit, in percent", "More labels find a false guarantee sooner. For later decisions.", { min: 0, max: 100, unit: 0.01 }),
    numberSetting("keep_images_s", "Keep queued images, in days", "For reviewers to see. Lowering it deletes older images; 0 stores none.", { min: 0, max: 90, unit: 86_400, isInteger: true }),
    urlSetting("viewer_url", "Link to your viewer", "{reference} stands for the caller’s id of the image."),
    numberSetting("false_alarm_level", "False alarms, in percent", "The highest probability of suspending a true guarantee. From the audit’s next start.", { min: 1e-7, max: 50, unit: 0.01 }),
    numberSetting("group_window_s", "A group stays open, in hours", "Images of one patient or slide within this time are sampled together.", { min: 0, max: 2160, unit: 3600 }),
    numberSetting("largest_group", "Most images in a group", "From the audit’s next start.", { min: 1, max: 1e7, isInteger: true }),
  ];
  const isEdited = ({ control }) => control.value !== control.defaultValue;

  /** Edited fields keep their text, unless `overwrite` is set. */
  function render(values, overwrite = false) {
    for (const setting of settings) {
      const text = setting.formatValue(values[setting.control.name]);
      if (overwrite || !isEdited(setting)) setting.control.value = text;
      setting.control.defaultValue = text;
    }
  }

  // Only edited fields are sent, so that another admin's change is not undone.
  const onsubmit = createActionHandler(outlet, async () => {
    const json = Object.fromEntries(settings.filter(isEdited).map(({ control, getValue }) => [control.name, getValue()]));
    const deletedCount = await saveConfirmingDeletion(json, async () => render(await patch("v1/admin/watch/settings", { json }), true));
    if (deletedCount === null) return;
    setChildren(outlet, notice("good", "Saved.", deletedCount > 0 && ` Deleted: ${formatQuantity(deletedCount, "stored image")}.`));
    onSaved();
  });

  const root = form(
    { class: "stack", onsubmit, oninput: () => setChildren(outlet) },
    div({ class: "fields thirds" }, settings.map((setting) => setting.root)),
    div(button({ class: "primary" }, "Save settings")),
    outlet,
  );
  return { root, render };
}
