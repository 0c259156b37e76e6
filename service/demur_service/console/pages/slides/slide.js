// One slide: its overlay, its tile counts, the area that was not scored, and its files.

import { post, request } from "../../api.js";
import { html, setChildren } from "../../dom.js";
import { formatCount, formatDateTime, formatEstimate } from "../../format.js";
import { confirmAction, downloadButton, loadInto } from "../../components/actions.js";
import { loadImage } from "../../components/authenticated-image.js";
import { decisionMark } from "../../components/badges.js";
import { checkbox } from "../../components/fields.js";
import { guaranteeCard } from "../../components/guarantee.js";
import { isUnfinished } from "../../components/jobs.js";
import { formatMessage } from "../../components/messages.js";
import { emptyState, notice } from "../../components/notices.js";
import { formatReason } from "../../components/reasons.js";
import { statisticList } from "../../components/table.js";

const { b, bdi, button, div, h2, h3, p, small } = html;

export const formatSlideName = ({ reference, id }) => (reference ? bdi(reference) : `Slide ${id.slice(-6)}`);
const getFilePath = (job, name) => `v1/slides/${job.id}/files/${name}`;

/** The overlay has the thumbnail's scale and origin, and below it a legend, which is cropped. */
async function loadOverlay(job) {
  const [thumbnail, overlay] = await Promise.all([
    loadImage(getFilePath(job, "thumbnail.jpg"), "The slide"),
    loadImage(getFilePath(job, "overlay.png"), "Its tiles, tinted by decision. The counts are given above."),
  ]);
  overlay.style.width = `${(100 * overlay.naturalWidth) / thumbnail.naturalWidth}%`;
  const frame = div(thumbnail, overlay);
  frame.style.setProperty("--aspect", thumbnail.naturalWidth / thumbnail.naturalHeight);
  return frame;
}

function overlayView(job) {
  const stage = loadInto(div({ class: "overlay" }), "Loading the map…", () => loadOverlay(job));
  const toggle = checkbox("Show the decisions", { checked: true, onchange: ({ target }) => stage.classList.toggle("bare", !target.checked) });
  return [stage, div({ class: "row between" }, toggle, small("Untinted parts were not scored: glass, very pale tissue, and partial tiles at the edges."))];
}

function slideStatistics({ tiles, reasons, area_mm2: area }, labels) {
  const tileCount = Object.values(tiles).reduce((sum, count) => sum + count, 0);
  if (!tileCount) return notice("warning", "No tile was scored, since no tissue was detected.");
  const reasonCounts = Object.entries(reasons).map(([reason, count]) => `${formatReason(reason)}: ${formatCount(count)}`);
  const statistic = (decision, index) => [
    [html.span({ class: `swatch tint-${index}` }), decisionMark(decision, labels)],
    [formatCount(tiles[decision]), small(`${formatEstimate(tiles[decision] / tileCount)} of the tiles`)],
  ];
  // Summaries that were stored by an earlier release have no areas.
  const unscored = area ? [["Not scored", [formatEstimate(area.not_scored / area.total), small("of the slide’s area")]]] : [];
  return [
    statisticList(...[...labels, "abstain"].map(statistic), ...unscored),
    reasonCounts.length > 0 && small(`Why it abstained. ${reasonCounts.join(" · ")}`),
  ];
}

function jobOutcome(job, guarantee, outlet) {
  const { summary, files } = job;
  if (job.suspended) return notice("bad", b("Withheld. "), "The guarantee of this slide’s policy is suspended.");
  if (job.error) return notice("bad", formatMessage(job.error));
  if (!summary) return null;
  const fileButton = (name) => downloadButton({ label: name, path: getFilePath(job, name), filename: `slide-${job.id}-${name}`, outlet });
  return [
    notice(summary.guarantee?.bounds && !summary.demonstration ? "plain" : "warning", summary.notes.join("\n")),
    slideStatistics(summary, guarantee.labels),
    files.length ? overlayView(job) : emptyState("Its files are gone.", "They have expired, or were deleted. Upload the slide again to see its map."),
    files.length > 0 && p({ class: "row" }, small(`Kept until ${formatDateTime(job.expires_at)}:`), files.map(fileButton)),
    summary.guarantee?.bounds && [h3("The guarantee about tiles"), guaranteeCard(guarantee, job.policy)],
  ];
}

/** `outlet` takes messages, and outlasts this view. */
export function slideView(job, guarantee, outlet, onChanged) {
  // The job may finish while the dialog is open. Unlike DELETE, this route then keeps its results.
  async function stopJob() {
    const { status } = await post(`v1/slides/${job.id}/cancel`);
    if (status === "succeeded") setChildren(outlet, notice("good", "The job had already finished, so its results are kept."));
  }

  const deleteFiles = () => request("DELETE", `v1/slides/${job.id}`);
  const [confirmLabel, onConfirm] = isUnfinished(job) ? ["Stop the job", stopJob] : ["Delete its files", deleteFiles];

  async function onclick() {
    const content = p("To see the map of ", b(formatSlideName(job)), ", you would have to upload it again.");
    setChildren(outlet);
    if (await confirmAction({ title: `${confirmLabel}?`, content, confirmLabel, onConfirm })) onChanged();
  }

  const hasAction = isUnfinished(job) || job.expires_at !== null;
  return [
    div({ class: "row between" }, h2(formatSlideName(job)), hasAction && button({ class: "quiet", "data-focus": "delete", onclick }, `${confirmLabel}…`)),
    jobOutcome(job, guarantee, outlet),
  ];
}
