// Form controls with their labels.

import { setChildren, html } from "../dom.js";

const { div, input, label, option, small } = html;
let fieldCount = 0;

/** A `name` attribute on `control` that equals an API parameter makes errors cite this label. */
export function field(name, control, hint) {
  control.id = `field-${++fieldCount}`;
  if (hint) control.setAttribute("aria-describedby", `${control.id}-hint`);
  return div(
    { class: "field" },
    label({ for: control.id }, name),
    control,
    hint && small({ id: `${control.id}-hint` }, hint),
  );
}

export const checkbox = (name, attributes) =>
  label({ class: "check" }, input({ type: "checkbox", ...attributes }), name);

/** Set a select's options to these `[value, text]` pairs. It keeps its selection, if that is among them. */
export function setOptions(select, options) {
  const selected = select.value;
  setChildren(select, options.map(([value, text]) => option({ value, selected: value === selected }, text)));
  return select;
}

export const selectInput = (attributes, options) => setOptions(html.select(attributes), options);

/** A progress bar and its text. Without `total`, it is indeterminate. */
export const progress = (text, done, total) =>
  label({ class: "progress" }, html.progress(total ? { value: done, max: total } : {}), small(text));
