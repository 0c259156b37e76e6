// Exploring trade-offs on a pilot. Once it has been seen, only the other rows are calibrated on.

import { html, saveBlob, setChildren } from "../../dom.js";
import { formatCount, formatEstimate, formatExactPercent } from "../../format.js";
import { gauge } from "../../components/gauge.js";
import { table } from "../../components/table.js";

const { b, button, div, h3, p, small } = html;

/** `onUse({metric: bound})` gets the targets of a row. */
export function explorationPanel(getMetricTitle, onUse) {
  const root = div();
  let remainingTable = null;

  function forecastRow({ levels, is_asked, certified, coverage }, trialCount) {
    const targets = Object.entries(levels).map(([metric, bound]) => p(`${getMetricTitle(metric)} `, b(formatExactPercent(bound))));
    const useButton = button({ type: "button", onclick: () => onUse(levels) }, "Use");
    useButton.ariaLabel = `Use ${targets.map((each) => each.textContent).join(", ")}`;
    return [
      [targets, is_asked && small("As you asked")],
      [`${certified} of ${trialCount}`, gauge(certified / trialCount)],
      coverage === null ? "–" : [formatEstimate(coverage), gauge(coverage)],
      useButton,
    ];
  }

  return {
    root,
    /** The rows outside the pilot as a CSV Blob, or null before any exploration. */
    getRemainingTable: () => remainingTable,
    /** `sourceName` is the explored file's, from which the download's is derived. */
    render({ pilot_cases, other_cases, other_table, trials, forecasts }, sourceName) {
      remainingTable = new Blob([other_table], { type: "text/csv" });
      const onclick = () => saveBlob(remainingTable, `${sourceName.replace(/\.\w+$/, "")}-without-pilot.csv`);
      setChildren(
        root,
        div(
          { class: "forecast stack" },
          h3("Trade-offs"),
          table("Trade-offs", ["Targets", "Simulations certified", "Images answered", "Action"], forecasts.map((each) => forecastRow(each, trials))),
          p(
            { class: "note" },
            `Rough estimates, from calibrations simulated on the pilot. Its ${formatCount(pilot_cases)} rows are now set aside: `,
            b(`Calibrate uses only the other ${formatCount(other_cases)}`),
            ", which nothing here has looked at. ",
            button({ type: "button", class: "link", onclick }, "Download them"),
          ),
        ),
      );
    },
    clear() {
      remainingTable = null;
      setChildren(root);
    },
  };
}
