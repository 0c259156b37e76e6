// The form that uploads slides. One that is dropped during an upload is queued behind it.

import { html, setChildren } from "../../dom.js";
import { dropZone } from "../../components/drop-zone.js";
import { field } from "../../components/fields.js";
import { errorNotice } from "../../components/notices.js";
import { policySelector } from "../../components/policy-selector.js";
import { uploadQueue } from "../../components/uploads.js";

const { b, bdi, form, input } = html;

/** `onUploaded(job)` runs once the service has queued a slide. */
export function slideUploadForm(onUploaded) {
  const policy = policySelector();
  const reference = input({ name: "reference", maxlength: 256, autocomplete: "off", placeholder: "Optional" });
  const spacing = input({ name: "spacing", type: "number", min: 0.002, max: 999, step: "any", placeholder: "As the file states" });
  const uploads = uploadQueue();
  const outlet = html.div();

  function onFiles([file]) {
    const isValid = root.reportValidity();
    setChildren(outlet, !isValid && errorNotice(bdi(file.name), " was not uploaded. Correct the field above, and drop it again."));
    if (!isValid) return;
    const query = { policy: policy.getName(), reference: reference.value.trim(), spacing: spacing.value };
    reference.value = spacing.value = ""; // They must not carry over to the next slide.
    const label = [b(bdi(file.name)), query.reference && [" · ", bdi(query.reference)]];
    uploads.enqueue({ label, path: "v1/slides", options: { body: file, query }, onUploaded });
  }

  const zone = dropZone({
    prompt: "Drop a slide here, or choose one",
    hint: "SVS, TIFF, NDPI, or a zip of DICOM files.",
    limitHint: "Pack the files of a DICOM series in a zip.",
    onFiles,
  });
  const root = form(
    { class: "stack", onsubmit: (event) => event.preventDefault() },
    field("Reference", reference, "Logged in clear, so put no patient data in it."),
    field("Scale, in µm a pixel", spacing),
    policy.root,
    zone.root,
    outlet,
    uploads.root,
  );
  return { root, setPolicies: policy.setPolicies };
}
