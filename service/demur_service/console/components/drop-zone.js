// A drop target for files or directories, which is also the label of a file input.

import { html, setChildren } from "../dom.js";
import { formatQuantity } from "../format.js";
import { errorNotice } from "./notices.js";

/** Within a dropped directory. The command line skips the same files. */
const IGNORED_NAME = /^\.|^(thumbs\.db|desktop\.ini|__macosx|dicomdir|license|readme)$|\.(txt|md|csv|tsv|xlsx|parquet|json|geojson|xml)$/i;

async function readEntryFiles(entry) {
  if (entry.isFile) return [await new Promise((resolve, reject) => entry.file(resolve, reject))];
  const reader = entry.createReader();
  const files = [];
  for (let batch; (batch = await new Promise((resolve, reject) => reader.readEntries(resolve, reject))).length; ) {
    for (const child of batch) if (!IGNORED_NAME.test(child.name)) files.push(await readEntryFiles(child));
  }
  return files.flat();
}

async function readDroppedFiles({ items }) {
  const fileItems = [...items].filter((item) => item.kind === "file");
  const pendingFiles = fileItems.map((item) => {
    const entry = item.webkitGetAsEntry();
    return entry?.isDirectory ? readEntryFiles(entry) : item.getAsFile();
  });
  return (await Promise.all(pendingFiles)).flat();
}

/** Calls `onFiles(files)` with 1 to `maxFiles` files. Any other count is an error, which `limitHint` follows. */
export function dropZone({ prompt, hint, maxFiles = 1, limitHint = "", onFiles }) {
  const outlet = html.div();

  function emitFiles(files) {
    const error =
      (files.length === 0 && "No usable file was found in what you dropped.") ||
      (files.length > maxFiles && `That is ${formatQuantity(files.length, "file")}; the limit is ${maxFiles} at a time. ${limitHint}`);
    setChildren(outlet, error && errorNotice(error));
    if (!error) onFiles(files);
  }

  const input = html.input({
    type: "file",
    class: "unseen",
    multiple: maxFiles > 1,
    onchange() {
      emitFiles([...input.files]);
      input.value = ""; // So that the same file can be selected again.
    },
  });
  const label = html.label(
    {
      class: "drop",
      ondragover: () => label.classList.add("over"),
      ondragleave: () => label.classList.remove("over"),
      ondrop({ dataTransfer }) {
        label.classList.remove("over");
        readDroppedFiles(dataTransfer).then(emitFiles, () => setChildren(outlet, errorNotice("The browser could not read what you dropped.")));
      },
    },
    input,
    html.b(prompt),
    html.small(hint),
  );
  return { root: html.div({ class: "stack" }, label, outlet), focus: () => input.focus(), emitFiles };
}
