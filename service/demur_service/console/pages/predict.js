// Try: drop images, and see each decision beside the guarantee under which it was given.

import { createRandomId, post, retryWhileBusy } from "../api.js";
import { html, setChildren, setChildrenKeepingFocus, skipUnchanged } from "../dom.js";
import { formatCount } from "../format.js";
import { decisionMark } from "../components/badges.js";
import { dropZone } from "../components/drop-zone.js";
import { getGuarantee, guaranteeCard } from "../components/guarantee.js";
import { emptyState } from "../components/notices.js";
import { policySelector } from "../components/policy-selector.js";
import { polledPage } from "../components/polling.js";
import { panel } from "../components/table.js";
import { guardUnload } from "../components/uploads.js";
import { tile } from "./predict/tile.js";

const { button, code, div, p, span, ul } = html;
const MAX_FILES = 500;
const MAX_CONCURRENT_REQUESTS = 4;
const FAILED = Symbol("not decided");

export function predictPage() {
  const policy = policySelector(() => renderGuarantee());
  const guaranteeOutlet = div();
  const outcomeCounts = div({ class: "row outcome-counts", role: "status" });
  const tiles = ul({ class: "tiles", "aria-label": "Decisions" });
  const samplesHint = p({ class: "note" }, "For the bundled model, drop the directory ", code("samples"), " of demur’s repository.");
  const noImages = emptyState("No images yet.", [p("Each one gets a label, or “abstain” where the model is not sure enough."), samplesHint]);
  const toolbar = div({ class: "row between", tabindex: -1 }, outcomeCounts, button({ class: "quiet", onclick: clearItems }, "Clear"));
  const guaranteeByCertificate = new Map();
  let servedGuarantee, outcomeFilter;
  let items = [];

  function renderGuarantee() {
    setChildren(guaranteeOutlet, guaranteeCard(servedGuarantee, policy.getName()));
    samplesHint.hidden = !servedGuarantee.demonstration;
    for (const each of items) each.tile.compareGuarantee(servedGuarantee.certificate, policy.getName());
  }

  function setFilter(outcome) {
    outcomeFilter = outcome;
    renderCounts();
  }

  function renderCounts() {
    const countOutcome = (outcome) => items.filter((each) => each.outcome === outcome).length;
    const waitingCount = countOutcome(undefined);
    const outcomes = new Set([...servedGuarantee.labels, "abstain", ...items.map((each) => each.outcome).filter(Boolean)]);
    const filterButton = (outcome, index) =>
      button(
        {
          class: "quiet",
          title: "Show only these",
          "aria-pressed": String(outcome === outcomeFilter),
          "data-focus": index,
          onclick: () => setFilter(outcome === outcomeFilter ? undefined : outcome),
        },
        outcome === FAILED ? "not decided" : decisionMark(outcome, servedGuarantee.labels),
        " ",
        formatCount(countOutcome(outcome)),
      );
    setChildrenKeepingFocus(outcomeCounts, [...outcomes].map(filterButton), waitingCount > 0 && span({ class: "note" }, `${formatCount(waitingCount)} waiting`));
    for (const each of items) each.tile.root.hidden = outcomeFilter !== undefined && each.outcome !== outcomeFilter;
    outcomeCounts.ariaBusy = waitingCount > 0;
    noImages.hidden = items.length > 0;
    toolbar.hidden = tiles.hidden = !items.length;
  }

  function clearItems() {
    items = [];
    setChildren(tiles);
    setFilter(undefined);
    zone.focus();
  }

  async function predictItem(item) {
    const isListed = () => items.includes(item);
    try {
      // Only the bytes: the file's name stays in the browser.
      item.decision ??= await retryWhileBusy(() => post("v1/predict", { body: item.file, query: { policy: item.policyName, group: item.group } }), isListed);
      const { certificate, status } = item.decision.guarantee;
      if (!guaranteeByCertificate.has(certificate)) guaranteeByCertificate.set(certificate, await getGuarantee(certificate));
      item.outcome = item.decision.decision;
      item.tile.showDecision(item.decision, guaranteeByCertificate.get(certificate));
      item.tile.compareGuarantee(servedGuarantee.certificate, policy.getName());
      if (certificate !== servedGuarantee.certificate || status !== servedGuarantee.policies[item.policyName]?.status) page.reload();
    } catch (problem) {
      item.outcome = FAILED;
      item.tile.showError(problem, () => predictItems([item]));
    }
    renderCounts();
  }

  async function predictItems(batch) {
    for (const item of batch) {
      item.outcome = undefined;
      item.tile.showWaiting();
    }
    setFilter(undefined);
    const queue = batch.values();
    const runWorker = async () => {
      for (const item of queue) if (items.includes(item)) await predictItem(item);
    };
    await Promise.all(Array.from({ length: MAX_CONCURRENT_REQUESTS }, runWorker)).finally(guardUnload());
  }

  const zone = dropZone({
    prompt: "Drop images or a directory here, or choose files",
    hint: "JPEG, PNG, TIFF or DICOM. Decisions are logged like any other; file names are not sent.",
    maxFiles: MAX_FILES,
    limitHint: "For more, use demur predict.",
    onFiles(files) {
      const policyName = policy.getName();
      // Under bounds on patients an ungrouped image would pause the monitor. One drop is one unit.
      const group = servedGuarantee.unit === "image" ? undefined : createRandomId();
      const batch = files.map((file) => ({ file, policyName, group, tile: tile(file) }));
      items.push(...batch);
      tiles.prepend(...batch.map((item) => item.tile.root));
      predictItems(batch);
    },
  });
  const render = skipUnchanged((guarantee) => {
    servedGuarantee = guarantee;
    guaranteeByCertificate.set(guarantee.certificate, guarantee);
    policy.setPolicies(guarantee);
    renderGuarantee();
    renderCounts();
  });
  const page = polledPage({
    title: "Try",
    purpose: "See what the served model decides, and what is guaranteed about its answers.",
    content: div(
      { class: "split" },
      div({ class: "stack" }, zone.root, toolbar, noImages, tiles),
      div({ class: "beside" }, panel("The guarantee", policy.root, guaranteeOutlet)),
    ),
    onEnter(signal) {
      const onPaste = ({ clipboardData: { files } }) => servedGuarantee && files.length && zone.emitFiles([...files]);
      addEventListener("paste", onPaste, { signal });
    },
    async load(signal) {
      const guarantee = await getGuarantee();
      if (!signal.aborted) render(guarantee);
      return 15_000;
    },
  });
  return page;
}
