// States and decisions. Each has a word and a shape, so none rests on colour.

import { html } from "../dom.js";
import { formatExactPercent } from "../format.js";

/** `tone` is good, warning, bad, busy or plain. */
export const badge = (tone, text) => html.span({ class: `badge ${tone}` }, text);

/** `decision` is one of `labels`, or `abstain`. */
export const getDecisionClass = (decision, labels) => ["negative", "positive"][labels.indexOf(decision)] ?? "abstain";

export const decisionMark = (decision, labels) =>
  html.span({ class: `decision ${getDecisionClass(decision, labels)}` }, html.bdi(decision));

export const demonstrationMark = () => badge("warning", "Demonstration: not for clinical use");

/** `delta` is the probability of a false guarantee, which includes that of an atypical site. */
export const provisionalMark = (delta) => badge("warning", `Provisional: false with probability up to ${formatExactPercent(delta)}`);
