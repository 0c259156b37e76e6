// A plot over time. The pointer and the arrow keys read out single steps.

import { setChildren, html, svg } from "../dom.js";
import { formatDateTime } from "../format.js";

const { div, p, span } = html;
const HEIGHT = 100;
const DAY_MS = 86_400_000;
const timeFormat = new Intl.DateTimeFormat(undefined, { timeStyle: "short" });
const dateFormat = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric" });

/** The first of 2, 4, 6, 8 or 10 times a power of ten that is no less: its half is round too. */
function roundAxisMax(maxValue) {
  const power = 10 ** Math.floor(Math.log10(maxValue));
  return [1, 2, 4, 6, 8, 10].map((step) => step * power).find((axisMax) => axisMax >= maxValue * (1 - 1e-9));
}

function timeLabels(points) {
  const times = [0, 1 / 3, 2 / 3, 1].map((fraction) => new Date(points[Math.round(fraction * (points.length - 1))].at));
  const format = times.at(-1) - times[0] > 2 * DAY_MS ? dateFormat : timeFormat;
  return times.map((time) => span(format.format(time)));
}

/** The line breaks where nothing was measured, and a value with no neighbour becomes a dot. */
function line(yCoordinates, style) {
  const isMeasured = (index) => yCoordinates[index] != null;
  const toPathCommand = (y, x) => (y === null ? "" : `${isMeasured(x - 1) ? "L" : "M"}${x + 0.5} ${y}`);
  const keepIsolated = (y, x) => (isMeasured(x - 1) || isMeasured(x + 1) ? null : y);
  return [svg.path({ class: `trace ${style}`, d: yCoordinates.map(toPathCommand).join("") }), dots(yCoordinates.map(keepIsolated), `dots ${style}`)];
}

const dots = (yCoordinates, style) =>
  svg.path({ class: `trace ${style}`, d: yCoordinates.map((y, x) => (y === null ? "" : `M${x + 0.5} ${y}h0.001`)).join("") });

const bars = (yCoordinates) =>
  svg.path({ class: "bars", d: yCoordinates.map((y, x) => `M${x + 0.12} ${HEIGHT}V${y}h0.76V${HEIGHT}z`).join("") });

const MARKS = { first: line, second: line, flags: dots, bars };

const legend = ({ name, style }) =>
  span(
    { class: "legend" },
    svg.svg({ "aria-hidden": "true" }, svg.path({ class: `trace ${style}`, d: style === "flags" ? "M10 5h0.001" : "M1 5H19" })),
    name,
  );

/** Each trace has a `name`, a `style` among MARKS, and `getValue(point)`, which is a number or null. */
export function chart({ title, traces, format, minAxisMax, maxAxisMax = Infinity }) {
  const [levels, times] = ["levels", "times"].map((name) => div({ class: name, "aria-hidden": "true" }));
  const readout = p({ class: "readout note row", "aria-live": "polite" });
  const drawing = svg.svg({ preserveAspectRatio: "none", "aria-hidden": "true" });
  const cursor = svg.path({ class: "cursor" });
  let points = [];
  let cursorIndex = null;

  function moveCursor(index) {
    cursorIndex = index === null ? null : Math.min(Math.max(index, 0), points.length - 1);
    cursor.setAttribute("d", cursorIndex === null ? "" : `M${cursorIndex + 0.5} 0V${HEIGHT}`);
    if (cursorIndex === null) return setChildren(readout, traces.length > 1 && traces.map(legend));
    const measured = traces.filter(({ getValue }) => getValue(points[cursorIndex]) !== null);
    const values = measured.map(({ name, style, getValue }) => (style === "flags" ? name : `${name} ${format(getValue(points[cursorIndex]))}`));
    return setChildren(readout, `${formatDateTime(points[cursorIndex].at)}: ${values.join(", ") || "nothing measured"}`);
  }

  function onkeydown(event) {
    const from = cursorIndex ?? points.length;
    const index = { ArrowLeft: from - 1, ArrowRight: from + 1, Home: 0, End: points.length }[event.key];
    if (index === undefined) return;
    event.preventDefault();
    moveCursor(index);
  }

  const plot = div(
    {
      class: "plot",
      tabindex: 0,
      role: "application",
      "aria-label": `${title} over time. The arrow keys read each step.`,
      onkeydown,
      onfocus: () => moveCursor(cursorIndex ?? points.length),
      onblur: () => moveCursor(null),
      onpointermove: ({ clientX }) => {
        const { left, width } = plot.getBoundingClientRect();
        moveCursor(Math.floor((points.length * (clientX - left)) / width));
      },
      onpointerleave: () => moveCursor(null),
    },
    drawing,
  );

  function render(newPoints) {
    points = newPoints;
    const values = traces.map(({ getValue }) => points.map(getValue));
    const axisMax = Math.min(roundAxisMax(Math.max(minAxisMax, ...values.flat())), maxAxisMax);
    const yCoordinates = (list) => list.map((value) => (value === null ? null : HEIGHT * (1 - value / axisMax)));
    drawing.setAttribute("viewBox", `0 0 ${points.length} ${HEIGHT}`);
    setChildren(
      drawing,
      svg.path({ class: "grid", d: [0, HEIGHT / 2, HEIGHT].map((y) => `M0 ${y}H${points.length}`).join("") }),
      traces.map(({ style }, index) => MARKS[style](yCoordinates(values[index]), style)),
      cursor,
    );
    setChildren(levels, [0, axisMax / 2, axisMax].map((level) => span(format(level))));
    setChildren(times, timeLabels(points));
    moveCursor(cursorIndex);
  }

  return { root: div({ class: "chart" }, levels, plot, times, readout), render };
}
