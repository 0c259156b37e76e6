// Registering a certificate or a model that was made at the command line.

import { html } from "../../dom.js";
import { formatShortId } from "../../format.js";
import { dropZone } from "../../components/drop-zone.js";
import { notice } from "../../components/notices.js";
import { uploadQueue } from "../../components/uploads.js";

const { bdi, code, details, div, summary } = html;

function buildUpload(file) {
  if (!/\.zip$/i.test(file.name)) return { kind: "Certificate", path: "v1/admin/certificates", body: file };
  const body = new FormData();
  body.append("model", file, "upload");
  return { kind: "Model", path: "v1/admin/models", body };
}

export function importZone(onRegistered) {
  const registered = div({ class: "stack", role: "status" });
  const uploads = uploadQueue();
  const zone = dropZone({
    prompt: "Drop a certificate, or a zip of a model directory",
    hint: "As demur calibrate, train or package wrote it. Nothing is served until you activate it.",
    onFiles([file]) {
      const { kind, path, body } = buildUpload(file);
      const onUploaded = ({ id, fingerprint }) => {
        registered.append(notice("good", `${kind} `, code(formatShortId(id ?? fingerprint)), " is registered."));
        onRegistered();
      };
      uploads.enqueue({ label: bdi(file.name), path, options: { body }, onUploaded });
    },
  });
  return details(summary("Add a certificate or a model from a file"), div({ class: "stack" }, zone.root, uploads.root, registered));
}
