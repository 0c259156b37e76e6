// The rows in which targets are set: a metric, and its bound in percent.

import { html, setChildren } from "../../dom.js";
import { selectInput } from "../../components/fields.js";

const { button, div, fieldset, input, legend, small, span } = html;
const INITIAL_METRICS = ["fnr", "fpr"];

function targetRow(metrics, metricName, onRemove) {
  const metric = selectInput({ "aria-label": "Metric", onchange: renderMetric }, metrics.map((each) => [each.metric, each.title]));
  const bound = input({ type: "number", required: true, min: 0.0001, max: 99.9999, step: "any" });
  const [direction, meaning] = [span({ class: "direction" }), small()];
  const removeButton = button({ type: "button", class: "quiet", onclick: onRemove }, "Remove");
  const getMetric = () => metrics.find((each) => each.metric === metric.value);

  function renderMetric() {
    const selected = getMetric();
    const directionText = selected.sign === "<=" ? "at most" : "at least";
    setChildren(direction, directionText);
    setChildren(meaning, selected.meaning);
    bound.ariaLabel = `${selected.title}, ${directionText}, in percent`;
    removeButton.ariaLabel = `Remove ${selected.title}`;
  }

  metric.value = metricName;
  renderMetric();
  return {
    root: div({ class: "target" }, metric, span({ class: "row" }, direction, bound, "%"), removeButton, meaning),
    metric,
    bound,
    getTarget: () => `${metric.value}${getMetric().sign}${bound.valueAsNumber}%`,
  };
}

/** `onEdit()` runs when a target is added, removed or changed. */
export function targetRows(onEdit) {
  const rows = new Set();
  const list = div({ class: "stack", oninput: onEdit });
  let metrics = [];

  function addRow(metricName) {
    const row = targetRow(metrics, metricName, () => {
      rows.delete(row);
      row.root.remove();
      addButton.focus();
      onEdit();
    });
    rows.add(row);
    list.append(row.root);
    onEdit();
    return row;
  }

  function addUnusedMetric() {
    const unused = metrics.find((each) => ![...rows].some((row) => row.metric.value === each.metric));
    if (unused) addRow(unused.metric).metric.focus();
  }

  const addButton = button({ type: "button", onclick: addUnusedMetric }, "Add a target");
  return {
    root: fieldset({ class: "stack" }, legend("Targets, which must hold together"), list, div(addButton)),
    getTargets: () => [...rows].map((row) => row.getTarget()),
    /** Replace every row, so that the form holds exactly these targets. The bounds are fractions. */
    setTargets(boundByMetric) {
      rows.clear();
      setChildren(list);
      for (const [metricName, bound] of Object.entries(boundByMetric)) addRow(metricName).bound.value = Number((100 * bound).toPrecision(10));
    },
    setMetrics(newMetrics) {
      metrics = newMetrics;
      INITIAL_METRICS.forEach(addRow);
    },
  };
}
