// Slides: upload a whole slide, follow its job, and see the map of its tiles.

import { get } from "../api.js";
import { html, setChildren, setChildrenKeepingFocus, skipUnchanged } from "../dom.js";
import { formatCount, formatDateTime } from "../format.js";
import { progress } from "../components/fields.js";
import { getGuarantee } from "../components/guarantee.js";
import { isUnfinished, jobBadge } from "../components/jobs.js";
import { emptyState } from "../components/notices.js";
import { polledPage } from "../components/polling.js";
import { panel } from "../components/table.js";
import { formatSlideName, slideView } from "./slides/slide.js";
import { slideUploadForm } from "./slides/upload-form.js";

const { a, div, li, p, section, small, ul } = html;
const TEXT_BY_STATUS = { queued: "Queued", running: "Running", succeeded: "Mapped", failed: "Failed" };

function slideList(jobs, shownId, onclick) {
  if (!jobs.length) return p({ class: "note" }, "None yet.");
  const jobItem = (job) =>
    li(
      { "aria-current": job.id === shownId && "true" },
      div(
        { class: "row between" },
        a({ href: `#/slides/${job.id}`, "data-focus": job.id, onclick }, formatSlideName(job)),
        jobBadge(job.status, job.error_code === "cancelled" ? "Cancelled" : TEXT_BY_STATUS[job.status]),
      ),
      small(formatDateTime(job.created_at)),
    );
  return ul({ class: "list" }, jobs.map(jobItem));
}

function jobProgress({ status, progress: { stage, done, total } }) {
  if (status === "queued") return progress("Waiting in the queue");
  return stage && total ? progress(`${stage}: ${formatCount(done)} of ${formatCount(total)}`, done, total) : progress("Opening the slide");
}

/** Progress changes with every poll, and must not cause the rest of a job to be rendered again. */
const omitProgress = (job) => ({ ...job, progress: null });

export function slidesPage() {
  const [view, progressOutlet, list, outlet] = [div({ class: "stack" }), div(), div(), div({ role: "status" })];
  const slidePanel = section({ class: "panel stack", "aria-label": "The slide", tabindex: -1 }, outlet, view, progressOutlet);
  const uploadForm = slideUploadForm(({ id }) => {
    if (page.root.isConnected) location.hash = `#/slides/${id}`;
  });
  const noSlides = emptyState("No slides yet.", "Each tile of tissue gets a label or “abstain”, drawn over the slide.");
  const notFound = emptyState("No such slide.", "It is not among the latest that this key may see.");
  const loading = p({ class: "waiting" }, "Loading…");
  let shownId;

  function revealSlide() {
    slidePanel.focus({ preventScroll: true });
    slidePanel.scrollIntoView();
  }

  const renderList = skipUnchanged((jobs, id) => setChildrenKeepingFocus(list, slideList(jobs, id, revealSlide)));
  const renderPolicies = skipUnchanged(uploadForm.setPolicies);
  const renderSlide = skipUnchanged((job, guarantee, placeholder) =>
    setChildrenKeepingFocus(view, job ? slideView(job, guarantee, outlet, page.reload) : { loading, noSlides, notFound }[placeholder]),
  );

  const page = polledPage({
    title: "Slides",
    purpose: "A map of a whole slide, tile by tile. It makes no claim about the slide or the patient.",
    content: div({ class: "split" }, slidePanel, div({ class: "stack loose" }, panel("New slide", uploadForm.root), panel("Slides", list))),
    async load(signal, selectedId) {
      // An address must never show another slide than the one it names, even while loading.
      if (selectedId && selectedId !== shownId) {
        shownId = selectedId;
        renderSlide(null, null, "loading");
        setChildren(progressOutlet);
        setChildren(outlet);
      }
      // Earlier slides can be seen even while no certificate is served.
      const [{ slides }, served] = await Promise.all([get("v1/slides"), getGuarantee().catch(() => null)]);
      const job = selectedId ? slides.find(({ id }) => id === selectedId) : slides[0];
      const guarantee = job && (job.certificate === served?.certificate ? served : await getGuarantee(job.certificate));
      if (signal.aborted) return 0;
      if (!selectedId && job?.id !== shownId) setChildren(outlet);
      shownId = selectedId || job?.id;
      if (served) renderPolicies(served);
      renderList(slides.map(omitProgress), job?.id);
      renderSlide(job && omitProgress(job), guarantee, !job && (selectedId ? "notFound" : "noSlides"));
      setChildren(progressOutlet, job && isUnfinished(job) && jobProgress(job));
      return slides.some(isUnfinished) ? 700 : 10_000;
    },
  });
  return page;
}
