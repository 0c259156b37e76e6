// Tables, definition lists, and the titled panels that hold them.

import { html } from "../dom.js";

const { dd, div, dl, dt, h2, section, tbody, td, th, thead, tr } = html;

/** The first cell of each row names it. On a narrow screen each row becomes a card. */
export function table(name, headings, rows) {
  const row = ([first, ...cells]) =>
    tr(
      th({ scope: "row" }, first),
      cells.map((cell, index) => td({ "data-heading": headings[index + 1] }, cell)),
    );
  return html.table(
    { "aria-label": name },
    thead(tr(headings.map((heading) => th({ scope: "col" }, heading)))),
    tbody(rows.map(row)),
  );
}

/** `[name, value]` pairs; a false one is left out. */
export const definitionList = (...pairs) =>
  dl({ class: "facts" }, pairs.filter(Boolean).map(([name, value]) => div(dt(name), dd(value))));

/** Headline numbers, as `[name, value]` pairs. */
export const statisticList = (...pairs) => dl({ class: "figures" }, pairs.map(([name, value]) => div(dt(name), dd(value))));

export const panel = (title, ...content) =>
  section({ class: "panel stack", "aria-label": title }, h2(title), content);
