// A bar filled to a level, with a needle at a limit. The numbers always stand beside it as text.

import { html } from "../dom.js";

const toCssPercent = (fraction) => `${100 * Math.min(Math.max(fraction, 0), 1)}%`;

/** `level` and `needle` are fractions of the bar. */
export const gauge = (level, needle = null, tone = "") =>
  html.div(
    { class: `gauge ${tone}`, "aria-hidden": "true" },
    html.span({ class: "level", style: { width: toCssPercent(level) } }),
    needle !== null && html.span({ class: "needle", style: { left: toCssPercent(needle) } }),
  );
