// The fields that map a score table's own column names to the standard ones.

import { html } from "../../dom.js";
import { field } from "../../components/fields.js";

const FIELDS = [
  ["label_column", "True label column", "y_true", "The reference label of each row."],
  ["probability_column", "Probability column", "probability", "That of the positive class."],
  ["prediction_column", "Prediction column", "y_pred", "The predicted class, if there is no probability."],
  ["confidence_column", "Confidence column", "confidence", "The confidence in the predicted class."],
  ["labels", "Class names", "normal, tumor", "Negative first, unless they are 0 and 1 or the model’s."],
];

export function columnFields() {
  const fields = FIELDS.map(([name, label, placeholder, hint]) => field(label, html.input({ name, placeholder, maxlength: 256 }), hint));
  const root = html.details(html.summary("My table has other headings"), html.div({ class: "fields" }, fields));
  return {
    root,
    /** A disabled input is left out of the form's data. */
    setEnabled(isEnabled) {
      root.hidden = !isEnabled;
      for (const input of root.querySelectorAll("input")) input.disabled = !isEnabled;
    },
  };
}
