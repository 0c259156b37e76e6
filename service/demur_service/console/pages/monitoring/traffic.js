// Plots of volume, abstentions, latency and the traffic indicators.

import { html, setChildren } from "../../dom.js";
import { formatCount, formatDuration, formatEstimate } from "../../format.js";
import { chart } from "../../components/chart.js";
import { selectInput, setOptions } from "../../components/fields.js";
import { panel } from "../../components/table.js";

const { b, div, h2, p, small } = html;
/** Hours shown: their name, and the minutes of a step. */
const PERIODS = new Map([
  ["1", ["Last hour", 1]],
  ["24", ["Last 24 hours", 15]],
  ["168", ["Last 7 days", 120]],
  ["720", ["Last 30 days", 720]],
]);

const sumPoints = (points, getValue) => points.reduce((sum, point) => sum + getValue(point), 0);
const countDecisions = (points) => sumPoints(points, (point) => point.decisions);
const formatLatest = (points, name, format, caption) => {
  const point = points.findLast((each) => each[name] !== null);
  return point && [format(point[name]), caption];
};

const PLOTS = [
  {
    title: "Volume",
    format: formatCount,
    minAxisMax: 10,
    traces: [{ name: "decisions", style: "bars", getValue: (point) => point.decisions }],
    headline: (points) => countDecisions(points) && [formatCount(countDecisions(points)), "decisions in this period"],
  },
  {
    title: "Abstention rate",
    format: formatEstimate,
    minAxisMax: 0.1,
    maxAxisMax: 1,
    traces: [{ name: "abstained on", style: "first", getValue: (point) => point.abstention_rate }],
    headline: (points) =>
      countDecisions(points) && [
        formatEstimate(sumPoints(points, (point) => point.decisions * point.abstention_rate) / countDecisions(points)),
        "handed to a person",
      ],
  },
  {
    title: "Latency",
    format: formatDuration,
    minAxisMax: 0.002,
    traces: [
      { name: "median", style: "first", getValue: (point) => point.latency_p50_s },
      { name: "99th percentile", style: "second", getValue: (point) => point.latency_p99_s },
    ],
    headline: (points) => formatLatest(points, "latency_p50_s", formatDuration, "median for one image, at the last step"),
  },
  {
    title: "Indicator shift",
    format: formatEstimate,
    minAxisMax: 0.2,
    maxAxisMax: 1,
    traces: [
      { name: "largest shift", style: "first", getValue: (point) => point.drift },
      { name: "significant", style: "flags", getValue: (point) => (point.drifted ? point.drift : null) },
    ],
    headline: (points) => formatLatest(points, "drift", formatEstimate, "from the calibration images, at the last step"),
  },
];

export function trafficPlots(onchange) {
  const period = selectInput({ "aria-label": "Period", onchange }, [...PERIODS].map(([hours, [name]]) => [hours, name]));
  const policy = selectInput({ "aria-label": "Policy", onchange, hidden: true }, []);
  const plots = PLOTS.map((plot) => ({ ...plot, plot: chart(plot), summary: p() }));
  let policyNames;
  period.value = "24";

  return {
    root: div(
      { class: "stack" },
      div({ class: "row between" }, h2("Traffic"), div({ class: "row" }, policy, period)),
      div({ class: "halves charts" }, plots.map(({ title, summary, plot }) => panel(title, summary, plot.root))),
    ),
    getQuery: () => ({ hours: period.value, step_minutes: PERIODS.get(period.value)[1], policy: policy.value }),
    setPolicies(names) {
      if (policyNames === String(names)) return;
      policyNames = String(names);
      setOptions(policy, [["", "All policies"], ...names.map((name) => [name, name])]).hidden = names.length < 2;
    },
    render({ points }) {
      for (const { headline, summary, plot } of plots) {
        const [figure, caption] = headline(points) || ["", countDecisions(points) ? "Too little to measure yet" : "No decisions in this period"];
        setChildren(summary, b({ class: "headline" }, figure), " ", small(caption));
        plot.render(points);
      }
    },
  };
}
