// Uploads: their progress, and a guard against leaving the console while one is unfinished.

import { createRandomId, post } from "../api.js";
import { html, setChildren } from "../dom.js";
import { formatEstimate } from "../format.js";
import { runAction } from "./actions.js";
import { progress } from "./fields.js";

const pendingUploads = new Set();

export const hasPendingUploads = () => pendingUploads.size > 0;
export const discardPendingUploads = () => pendingUploads.clear();

addEventListener("beforeunload", (event) => hasPendingUploads() && event.preventDefault());

/** Make the browser ask before a reload or a closed tab, until the returned function is called. */
export function guardUnload() {
  const release = () => pendingUploads.delete(release);
  pendingUploads.add(release);
  return release;
}

/** Like `post`, with the unload guard and a progress bar in `outlet`. `processingText` follows the last byte. */
export function upload(outlet, path, options, processingText = "Checking the upload…") {
  const release = guardUnload();
  const onUpload = (sentBytes, totalBytes) =>
    setChildren(outlet, sentBytes < totalBytes ? progress(`Uploading: ${formatEstimate(sentBytes / totalBytes)}`, sentBytes, totalBytes) : progress(processingText));
  onUpload(0, 1);
  return post(path, { ...options, onUpload }).finally(() => {
    setChildren(outlet);
    release();
  });
}

/**
 * A list of uploads, sent one at a time. An entry is removed on success; after an error it stays,
 * and guards the page against unloading, until it is retried or discarded.
 */
export function uploadQueue() {
  const root = html.div({ class: "stack", role: "group", "aria-label": "Uploads" });
  let lastUpload = Promise.resolve();

  /** `options` are those of `post`; `onUploaded` gets the response. */
  function enqueue({ label, path, options, onUploaded }) {
    const release = guardUnload();
    const outlet = html.div();
    const discardButton = html.button({ type: "button", class: "link", onclick: remove }, "Discard");
    const entry = html.div({ class: "stack tight" }, html.div({ class: "row between" }, html.p(label), discardButton), outlet);
    // A retry after a lost response must not start a second job.
    const headers = { "Idempotency-Key": createRandomId() };

    function remove() {
      entry.remove();
      release();
    }

    async function send() {
      if (!pendingUploads.has(release)) return; // It was discarded, or its key was refused.
      discardButton.hidden = true;
      const response = await upload(outlet, path, { ...options, headers }).finally(() => (discardButton.hidden = false));
      remove();
      onUploaded(response);
    }

    function schedule() {
      setChildren(outlet, html.small("Waiting for the previous upload"));
      const run = () => runAction(outlet, send, schedule);
      lastUpload = lastUpload.then(run, run);
    }

    root.append(entry);
    schedule();
  }

  return { root, enqueue };
}
