// Requests that the user starts. Each shows its error in place, with a button to retry it.

import { getBlob } from "../api.js";
import { html, saveBlob, setChildren } from "../dom.js";
import { showError } from "./notices.js";

const { button, div, form, h2, p } = html;

/** Run `action()`. A Problem is shown in `outlet`, and `onRetry` by default runs `action` again. */
export async function runAction(outlet, action, onRetry = () => runAction(outlet, action)) {
  setChildren(outlet);
  try {
    await action();
  } catch (problem) {
    showError(outlet, problem, onRetry).scrollIntoView({ block: "nearest" });
  }
}

/** A `click` or `submit` handler that runs `action(event)`, one at a time. A retry clicks the button again. */
export function createActionHandler(outlet, action) {
  let isBusy = false;
  return async (event) => {
    event.preventDefault();
    if (isBusy) return;
    const control = event.submitter ?? event.currentTarget;
    isBusy = true;
    control.ariaDisabled = "true"; // `disabled` would lose the focus.
    try {
      await runAction(outlet, () => action(event), () => control.click());
    } finally {
      isBusy = false;
      control.ariaDisabled = null;
    }
  };
}

/** Fill `outlet` with `await load()`, with `loadingText` meanwhile. Returns `outlet` at once. */
export function loadInto(outlet, loadingText, load) {
  setChildren(outlet, p({ class: "waiting" }, loadingText));
  load().then(
    (content) => setChildren(outlet, content),
    (problem) => showError(outlet, problem, () => loadInto(outlet, loadingText, load)),
  );
  return outlet;
}

/** A button that saves the response to GET `path` as `filename`. Errors appear in `outlet`. */
export function downloadButton({ label, path, query, filename, outlet }) {
  const onclick = createActionHandler(outlet, async () => saveBlob(await getBlob(path, { query }), filename));
  return button({ type: "button", class: "link", "data-focus": `download ${filename}`, onclick }, label);
}

/**
 * Ask for confirmation in a modal dialog, and run `onConfirm()` while it is still open: after an
 * error, what was typed in `content` is still there. Resolves to whether `onConfirm` succeeded.
 * The focus starts on Cancel, unless an element of `content` has `autofocus`.
 */
export function confirmAction({ title, content, confirmLabel, onConfirm }) {
  const outlet = div();
  const { promise, resolve } = Promise.withResolvers();
  const cancelButton = button({ type: "button", autofocus: true, onclick: () => dialog.close() }, "Cancel");

  /** A request that was sent cannot be cancelled, so the dialog stays open until its response. */
  function setBusy(isBusy) {
    cancelButton.disabled = isBusy;
    dialog.setAttribute("closedby", isBusy ? "none" : "closerequest");
  }

  const onsubmit = createActionHandler(outlet, async () => {
    setBusy(true);
    await Promise.try(onConfirm).finally(() => setBusy(false));
    dialog.close("confirmed");
  });

  function onclose() {
    dialog.remove();
    resolve(dialog.returnValue === "confirmed");
  }

  const buttons = div({ class: "row end" }, cancelButton, button({ class: "primary" }, confirmLabel));
  const dialog = html.dialog(
    { "aria-labelledby": "dialog-title", onclose },
    form({ class: "stack", onsubmit }, h2({ id: "dialog-title" }, title), content, outlet, buttons),
  );
  document.body.append(dialog);
  dialog.showModal();
  return promise;
}
