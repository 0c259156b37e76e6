// The latest calibration jobs.

import { html } from "../../dom.js";
import { formatCount, formatDateTime, formatShortId } from "../../format.js";
import { progress } from "../../components/fields.js";
import { isUnfinished, jobBadge } from "../../components/jobs.js";
import { convertToPercent, formatMessage } from "../../components/messages.js";
import { emptyState } from "../../components/notices.js";

const { a, code, div, li, p, small, ul } = html;
const MAX_FINISHED_JOBS = 5;
const TEXT_BY_STATUS = { queued: "Queued", running: "Running", succeeded: "Certified", failed: "Failed" };

/** A refusal's targets, as the form's rows read: `fnr<=15%` becomes its metric's title and "at most 15%". */
const nameTargets = (text, getMetricTitle) =>
  text.replace(/\b([a-z]+)(<=|>=)(?=[\d.e-]+%)/g, (match, metric, sign) =>
    getMetricTitle(metric) ? `“${getMetricTitle(metric)}” ${sign === "<=" ? "at most" : "at least"} ` : match,
  );

function jobOutcome({ id, status, progress: { done, total }, certificate, error }, getMetricTitle) {
  if (status === "queued") return p({ class: "note" }, "Jobs run one at a time.");
  if (status === "failed") {
    return error.split("\n").map((line) => p({ class: "lines" }, formatMessage(nameTargets(convertToPercent(line), getMetricTitle))));
  }
  if (status === "running") {
    const isScoring = total && done < total;
    return isScoring ? progress(`Scored ${formatCount(done)} of ${formatCount(total)} images`, done, total) : progress("Certifying, and drawing the report");
  }
  return p(
    { class: "row" },
    code(formatShortId(certificate)),
    a({ href: `#/calibrate/${certificate}`, "data-focus": `compare ${id}` }, "Compare"),
    a({ href: `#/report/${certificate}`, "data-focus": `report ${id}` }, "Report"),
  );
}

export function jobList(jobs, getMetricTitle) {
  if (!jobs.length) return emptyState("No calibrations yet.", "A job appears here when you start one.");
  const jobItem = (job) =>
    li(
      div(
        { class: "row between" },
        jobBadge(job.status, job.error_code === "not_certifiable" ? "Not certifiable" : TEXT_BY_STATUS[job.status]),
        small(formatDateTime(job.created_at)),
      ),
      jobOutcome(job, getMetricTitle),
    );
  const shownJobs = jobs.filter((job, index) => index < MAX_FINISHED_JOBS || isUnfinished(job));
  return ul({ class: "list" }, shownJobs.map(jobItem));
}
