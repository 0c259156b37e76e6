// Empty states, notices and errors.

import { Problem } from "../api.js";
import { html, setChildren } from "../dom.js";
import { formatMessage } from "./messages.js";

const { b, button, div, p } = html;

export const emptyState = (headline, hint) => div({ class: "empty" }, p(b(headline)), div({ class: "stack" }, hint));

export const notice = (tone, ...content) => div({ class: `notice ${tone}` }, content);

export const errorNotice = (...content) => div({ class: "notice bad", role: "alert" }, content);

/**
 * Show `problem` in `outlet`, followed by `note`. If it is retryable, a button calls `onRetry`.
 * An error that is not a Problem is a bug in the console, and is rethrown.
 */
export function showError(outlet, problem, onRetry, note) {
  if (!(problem instanceof Problem)) throw problem;
  const message = p(formatMessage(problem.message, outlet.closest("dialog") ?? outlet.getRootNode()), note && ` ${note}`);

  function onclick() {
    outlet.closest("[tabindex]")?.focus({ preventScroll: true }); // The focused button is about to be removed.
    setChildren(outlet);
    onRetry();
  }

  const retryButton = onRetry && problem.isRetryable && button({ type: "button", onclick }, "Try again");
  return setChildren(outlet, errorNotice(div({ class: "error" }, message, retryButton)));
}
