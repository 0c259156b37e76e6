// Numbers, times and ids, as people read them.

const createFormatter = (options) => new Intl.NumberFormat("en", options).format;
const dateTimeFormat = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });

export const formatCount = createFormatter({});
export const formatEstimate = createFormatter({ style: "percent", maximumFractionDigits: 1 });
/** In full, for δ and for bounds: a rounded one would be another guarantee. */
export const formatExactPercent = createFormatter({ style: "percent", maximumSignificantDigits: 10 });
/** Rounded down, so that nothing short of certainty reads as 1. */
export const formatConfidence = createFormatter({
  minimumFractionDigits: 3,
  maximumFractionDigits: 4,
  roundingMode: "floor",
  useGrouping: false,
});
export const formatApproximate = createFormatter({ maximumSignificantDigits: 3 });

export const formatDuration = (seconds) => (seconds < 1 ? `${formatApproximate(1000 * seconds)} ms` : `${formatApproximate(seconds)} s`);
export const formatDateTime = (time) => dateTimeFormat.format(new Date(time));
export const formatShortId = (id) => id.slice(0, 12);
export const formatQuantity = (number, noun) => `${formatCount(number)} ${noun}${number === 1 ? "" : "s"}`;
export const formatIdentifier = (code) => code[0].toUpperCase() + code.slice(1).replaceAll("_", " ");

export function formatBound({ at_most, at_least, prevalence }) {
  const bound = at_most != null ? `≤ ${formatExactPercent(at_most)}` : `≥ ${formatExactPercent(at_least)}`;
  return prevalence ? `${bound} at a prevalence of ${[...new Set(prevalence)].map(formatExactPercent).join(" to ")}` : bound;
}
