// The service's messages, rewritten in the console's terms: its field labels, pages and percentages.

import { html } from "../dom.js";
import { formatExactPercent, formatIdentifier } from "../format.js";

/** `body.viewer_url: …` from a route's validation, or `delta: …` from that of a form's options. */
const FIELD_ERROR = /^(?<location>(?:body|query|path)\b\.?)?(?<parameter>[a-z_]*)[\w.]*: (?<reason>.*)/s;

/** Pydantic's messages, and what follows the field's label in their place. The first match applies. */
const VALIDATION_REASONS = [
  [/^Field required/, "is required"],
  [/^\w+ should (have at (?:most|least) \d+ \w+).*/, "must $1"],
  [/^String should match pattern.*/s, "is empty, too long, or has a character that is not allowed"],
  [/^Input should be a valid integer.*/, "must be a whole number"],
  // Numeric limits are left out: they are in the API's units, which a field may not use.
  [/^Input should be greater than.*/, "is too small"],
  [/^Input should be less than.*/, "is too large"],
  [/^(?:Input should|Extra inputs|JSON decode|Assertion failed).*/s, "is not valid"],
  [/^(?:Value error, )?it (?=must )/, ""],
  [/^(?:Value error, )?/, "is not valid: "],
];

/** Commands, options, routes and units, as the console's pages and controls present them. */
const INTERFACE_NAMES = [
  [/must be above 0 and below 1: write it like 0\.02 or 2%/g, "must be a percentage between 0% and 100%, such as 2%"],
  [/`demur slide` or \/v1\/slides/g, "the Slides page"],
  [/`demur plan`(?= estimates)/g, "“Explore trade-offs”"],
  [/`group_by=subdirectory`/g, "the subdirectory option of `unit`"],
  [/`group_by=COLUMN`/g, "`group_by`"],
  [/`([a-z]+_column)=COLUMN`/g, "`$1`"],
  [/`([a-z]+_column)=([^`]+)`/g, "`$1` set to “$2”"],
  [/`unit=image`/g, "the image option of `unit`"],
];

/** The number in `fnr<=0.15`, `δ = 0.005` or `δ is 0.005`, unless it is a percentage already. */
const FRACTION = /(?<=\b[a-z]+[<>]=|δ[a-z ]* (?:=|is) )\d+(?:\.\d+)?(?:e-\d+)?(?![\d%]|\.\d|e-)/g;

/** The console's fields take percentages, so a fraction copied into one would be 100 times too small. */
export const convertToPercent = (text) => text.replace(FRACTION, (value) => formatExactPercent(value));

function findFieldLabel(parameter, scope) {
  const control = scope.querySelector(`[name="${parameter}"]`);
  const label = control?.closest(".field")?.querySelector("label");
  return label && `“${label.textContent}”`;
}

function rewriteFieldError(message, scope) {
  const { location, parameter, reason } = FIELD_ERROR.exec(message)?.groups ?? {};
  const label = parameter && findFieldLabel(parameter, scope);
  if (!label && !location) return message;
  const subject = label || (parameter ? formatIdentifier(parameter) : "The request");
  return `${subject} ${reason.replace(...VALIDATION_REASONS.find(([pattern]) => pattern.test(reason)))}`;
}

/** `message` as a sentence. Parameters are named by the labels of the fields in `scope` with that `name`. */
export function formatMessage(message, scope = document) {
  return INTERFACE_NAMES.reduce((text, rule) => text.replace(...rule), rewriteFieldError(convertToPercent(message), scope))
    .replace(/`([a-z_]+)`/g, (match, parameter) => findFieldLabel(parameter, scope) ?? match)
    .replace(/^[a-z]+(?=[ ,])/, (word) => word[0].toUpperCase() + word.slice(1))
    .replace(/[^.?!]$/u, "$&.")
    .split(/`([^`]+)`/)
    .map((part, index) => (index % 2 ? html.code(part) : part));
}
