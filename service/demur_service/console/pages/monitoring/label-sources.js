// The client keys that send labels, and whether the audit counts them.

import { put } from "../../api.js";
import { html, setChildrenKeepingFocus } from "../../dom.js";
import { formatCount, formatQuantity } from "../../format.js";
import { confirmAction } from "../../components/actions.js";
import { badge } from "../../components/badges.js";
import { panel, table } from "../../components/table.js";

const { bdi, button, code, div, p, small } = html;

function trustButton(source, trusted, onChanged) {
  const verb = trusted ? "Trust" : "Withdraw labels";
  const effect = trusted
    ? `Its ${formatQuantity(source.ignored_labels, "ignored label")}, and all later ones, then count in the audit and take images off the review queue. ` +
      "Wrong labels can suspend the guarantee for everyone, and labels that repeat the model’s answer hide its errors. Trust it only if its labels come from people."
    : `Its ${formatQuantity(source.counted_labels, "counted label")}, and all later ones, are then ignored. Their images return to the review queue, and the audit is recomputed. A suspension stays until you resume it.`;

  async function onclick() {
    const isChanged = await confirmAction({
      title: [trusted ? "Trust the labels of " : "Withdraw the labels of ", bdi(source.name), "?"],
      content: p(effect),
      confirmLabel: verb,
      onConfirm: () => put(`v1/admin/watch/label-sources/${source.key}`, { json: { trusted } }),
    });
    if (isChanged) onChanged();
  }

  return button({ "data-focus": source.key, onclick }, `${verb}…`);
}

export function labelSourcesPanel(onChanged) {
  const outlet = div();
  const root = panel("Labels from client keys", p({ class: "note" }, "A client sees the model’s answer, so its labels are ignored unless you trust its key."), outlet);

  const row = (source) => [
    [bdi(source.name), small(code(source.key), source.revoked && " · revoked")],
    source.trusted ? badge("good", "Trusted") : badge(source.ignored_labels ? "warning" : "plain", "Not trusted"),
    formatCount(source.counted_labels),
    formatCount(source.ignored_labels),
    div(
      { class: "row" },
      !source.trusted && trustButton(source, true, onChanged),
      (source.trusted || source.counted_labels > 0) && trustButton(source, false, onChanged),
    ),
  ];

  function render({ sources }) {
    const relevant = sources.filter((source) => !source.revoked || source.counted_labels || source.ignored_labels);
    root.hidden = !relevant.length;
    setChildrenKeepingFocus(outlet, table("Client keys", ["Key", "Labels", "Counted", "Ignored", "Action"], relevant.map(row)));
  }

  return { root, render };
}
