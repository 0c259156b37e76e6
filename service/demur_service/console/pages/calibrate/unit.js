// The unit of independence. It has no default, since a wrong one makes the guarantee false.

import { html } from "../../dom.js";
import { field, selectInput } from "../../components/fields.js";

const OPTIONS = [
  ["", "Choose…"],
  ["column", "Patients or slides, named in a column"],
  ["subdirectory", "Patients or slides, each in a subdirectory of the zip"],
  ["image", "Images: no two are from the same patient"],
];

export function unitFields() {
  const unit = selectInput({ name: "unit", required: true, onchange: render }, OPTIONS);
  const column = html.input({ name: "group_by", value: "patient", required: true, pattern: ".*\\S.*" });
  const columnField = field("Group by column", column, "Bounds are then on the average group.");
  let isLocked = false;

  function render() {
    columnField.hidden = unit.value !== "column";
    unit.disabled = isLocked;
    column.disabled = isLocked || columnField.hidden;
  }

  render();
  return {
    root: html.div(
      { class: "fields" },
      field("Unit of independence", unit, "Tiles of one patient are not independent. Counting them as such gives a false guarantee."),
      columnField,
    ),
    /** Put the one parameter that states the unit into `body`, a FormData. */
    setParameter(body) {
      for (const { name } of [unit, column]) body.delete(name);
      if (unit.value === "image") body.set("unit", "image");
      else body.set("group_by", unit.value === "column" ? column.value.trim() : "subdirectory");
    },
    setLocked(value) {
      isLocked = value;
      render();
    },
    reset() {
      [unit.value, isLocked] = ["", false];
      render();
    },
  };
}
