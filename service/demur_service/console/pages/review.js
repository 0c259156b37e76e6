// Review: label abstentions and audit samples, by keyboard.

import { get } from "../api.js";
import { html, setChildren, setChildrenKeepingFocus, skipUnchanged } from "../dom.js";
import { formatCount, formatQuantity } from "../format.js";
import { confirmAction, runAction } from "../components/actions.js";
import { checkbox } from "../components/fields.js";
import { emptyState, notice } from "../components/notices.js";
import { polledPage } from "../components/polling.js";
import { definitionList, panel, statisticList } from "../components/table.js";
import { itemName, itemView, labelMark } from "./review/item.js";
import { ReviewSession } from "./review/session.js";

const { bdi, button, div, kbd, li, p, section, small, ul } = html;
const POLL_INTERVAL_MS = 4000;

/** Click the control in `root` that has this key as its shortcut. A held key labels only one image. */
function handleShortcut(event, root) {
  const isTyping = event.target.matches("input:not([type=checkbox]), textarea, select");
  if (isTyping || event.repeat || event.ctrlKey || event.altKey || event.metaKey || document.querySelector("dialog")) return;
  const controls = [...root.querySelectorAll("[aria-keyshortcuts]")];
  const control = controls.find((each) => each.getAttribute("aria-keyshortcuts").toLowerCase() === event.key.toLowerCase());
  if (!control) return;
  event.preventDefault();
  control.click();
}

/** A list of labelled images, each of which can be selected for correction. */
function labelledItemList(name, onSelect) {
  const root = ul({ class: "list given", "aria-label": name });
  let items = [];
  const row = (item) =>
    li(
      button({ class: "link", "data-focus": item.id, onclick: () => onSelect(items.find(({ id }) => id === item.id)) }, itemName(item)),
      labelMark(item.label, item.labels),
    );
  const renderRows = skipUnchanged((rows) => setChildrenKeepingFocus(root, rows.map(row)));
  return { root, render: (newItems) => renderRows((items = newItems)) };
}

function shortcutList() {
  const list = definitionList(
    [[kbd("1"), " ", kbd("2")], "Give the label, and go on"],
    [kbd("0"), "Cannot tell. The audit then counts it in the model’s favour"],
    [[kbd("←"), " ", kbd("→")], "Go back to correct a label, or skip"],
    [kbd("V"), "Open in the viewer, if one is set"],
  );
  list.classList.add("shortcuts");
  return list;
}

/** Resolves to whether the reviewer replaced the label that another has saved meanwhile. */
async function resolveConflict(session, item, label, subgroups) {
  const existing = await get(`v1/reviews/${item.id}`);
  const describe = (name, values) => [labelMark(name, item.labels), Object.entries(values).map(([column, value]) => bdi(` · ${column}: ${value}`))];
  const isReplaced = await confirmAction({
    title: "Another reviewer has labelled this image",
    content: [
      definitionList(["Their label", describe(existing.label, existing.subgroups)], ["Your label", describe(label, subgroups)]),
      p("Cancel keeps their label. Yours is then not saved."),
    ],
    confirmLabel: "Replace their label",
    onConfirm: () => session.saveLabel(item, label, subgroups, existing.label),
  });
  if (!isReplaced) Object.assign(item, { label: existing.label, subgroups: existing.subgroups });
  return isReplaced;
}

/** `#/review/unknown` also lists the audited images that anyone labelled "Cannot tell". */
export function reviewPage() {
  const session = new ReviewSession();
  const [itemOutlet, errorOutlet, leaseOutlet, statistics] = [div(), div(), div({ role: "status" }), div()];
  const saveStatus = p({ class: "note", role: "status" });
  let renderedItem = null;
  let [isSaving, isEntering] = [false, true];

  /** A handler that changes the session's position, then renders it and renews the lease. */
  const createNavigation = (navigate) => (target) => {
    if (isSaving) return;
    navigate(target);
    setChildren(errorOutlet);
    render();
    page.reload();
  };
  const selectItem = createNavigation((item) => session.select(item));
  const restart = createNavigation(() => session.restart());

  async function saveLabel(item, label, subgroups) {
    if (isSaving) return;
    isSaving = true;
    let isSaved = true;
    try {
      await session.saveLabel(item, label, subgroups, item.label);
    } catch (problem) {
      if (problem.code !== "label_conflict") throw problem;
      isSaved = await resolveConflict(session, item, label, subgroups);
    } finally {
      isSaving = false;
    }
    setChildren(saveStatus, isSaved ? "Saved: " : "Kept their label: ", itemName(item), " · ", labelMark(item.label, item.labels));
    selectItem(null);
  }

  function emptyQueueView() {
    if (session.isLoading) return div({ class: "stage" }, p({ class: "waiting" }, "Loading the next image…"));
    if (!session.waitingCount) return emptyState("Nothing waits for a label.", "Abstentions and images sampled for audit appear here by themselves.");
    const remaining = p(`Still without a label: ${formatQuantity(session.waitingCount, "image")}.`);
    if (!session.skippedItems.length) return emptyState("Other reviewers have the remaining images.", remaining);
    return emptyState("You are at the end of the queue.", [remaining, button({ "data-focus": "restart", onclick: restart }, "Go through them again")]);
  }

  const renderLeaseNotice = skipUnchanged((isLeaseLost) =>
    setChildren(leaseOutlet, isLeaseLost && notice("warning", "This image has been labelled meanwhile, or another reviewer has opened it. You can skip it.")),
  );

  function render() {
    const item = session.current;
    if (!item) setChildrenKeepingFocus(itemOutlet, emptyQueueView());
    else if (item !== renderedItem) {
      const onLabel = (label, subgroups) => runAction(errorOutlet, () => saveLabel(item, label, subgroups));
      setChildrenKeepingFocus(itemOutlet, itemView(item, onLabel));
    }
    renderedItem = item;
    navigation.hidden = !item && !session.history.length && !saveStatus.hasChildNodes();
    renderLeaseNotice(session.isLeaseLost && !isSaving);
    const priority = session.priorityCount ? [["Priority", formatCount(session.priorityCount)]] : [];
    setChildren(statistics, statisticList(...priority, ["Waiting", formatCount(session.waitingCount)]));
    latestLabels.render(session.labelledItems);
    latestPanel.hidden = !session.labelledItems.length;
  }

  const navigationButton = (text, key, navigate) => button({ class: "quiet", "aria-keyshortcuts": key, onclick: createNavigation(navigate) }, text);
  const navigation = div(
    { class: "row between" },
    navigationButton("← Back", "ArrowLeft", () => session.goBack()),
    saveStatus,
    navigationButton("Skip →", "ArrowRight", () => session.skip()),
  );
  const itemPanel = section({ class: "panel stack", "aria-label": "The image", tabindex: -1 }, leaseOutlet, itemOutlet, errorOutlet, navigation);
  const sampledOnly = checkbox("Only what the audit waits for", { onchange: restart });
  const latestLabels = labelledItemList("Your latest labels", selectItem);
  const latestPanel = panel("Your latest labels", small("Select one to correct it."), latestLabels.root);
  const unknownLabels = labelledItemList("Labelled “Cannot tell”", selectItem);
  const unknownPanel = panel("Labelled “Cannot tell”", small("Images sampled for audit, from all reviewers. Select one to label it again."), unknownLabels.root);
  const sidebar = div({ class: "stack loose" }, panel("Queue", statistics, sampledOnly), unknownPanel, latestPanel, panel("Keyboard", shortcutList()));

  const page = polledPage({
    title: "Review",
    purpose: "Abstentions and images sampled for audit, mixed. The model’s answer is hidden, so that it cannot bias you.",
    content: div({ class: "split" }, itemPanel, sidebar),
    onEnter(signal) {
      isEntering = true;
      session.restart();
      render();
      addEventListener("keydown", (event) => handleShortcut(event, itemPanel), { signal });
      addEventListener("pagehide", () => session.releaseLease(), { signal });
      signal.addEventListener("abort", () => session.releaseLease());
    },
    async load(signal, argument) {
      if (isEntering) await session.loadHistory();
      isEntering = false;
      const unknownItems = argument === "unknown" ? (await get("v1/reviews/unknown")).cases : [];
      await session.renewLease(sampledOnly.control.checked, signal);
      if (signal.aborted) return 0;
      unknownLabels.render(unknownItems);
      unknownPanel.hidden = !unknownItems.length;
      render();
      return POLL_INTERVAL_MS;
    },
  });
  return page;
}
