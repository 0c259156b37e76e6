// A certificate's report, in a frame that runs no script.

import { getBlob } from "../api.js";
import { html, setChildren, skipUnchanged } from "../dom.js";
import { formatShortId } from "../format.js";
import { downloadButton, loadInto } from "../components/actions.js";
import { getGuarantee } from "../components/guarantee.js";
import { polledPage } from "../components/polling.js";

const { a, div, iframe } = html;

function reportFrame(markup) {
  // The empty page brings the report's own security policy. The console's allows no inline style.
  const frame = iframe({ class: "report", title: "Report", src: "console/report-frame.html", sandbox: "allow-same-origin" });
  frame.addEventListener("load", () => {
    const page = frame.contentDocument.documentElement;
    page.innerHTML = markup;
    new ResizeObserver(() => requestAnimationFrame(() => (frame.style.height = `${page.offsetHeight}px`))).observe(page);
  });
  return frame;
}

export function reportPage() {
  const [actions, outlet, report] = [div({ class: "row" }), div(), div()];
  const content = div({ class: "stack" }, actions, outlet, report);
  let shownId;

  const renderReport = skipUnchanged((id) => {
    const path = `v1/admin/certificates/${encodeURIComponent(id)}/report`;
    setChildren(
      actions,
      a({ href: `#/calibrate/${id}` }, "Back to Calibrate"),
      downloadButton({ label: "Download", path, filename: `report-${formatShortId(id)}.html`, outlet }),
    );
    setChildren(report, loadInto(div(), "Loading the report…", async () => reportFrame(await (await getBlob(path)).text())));
  });

  return polledPage({
    title: "Report",
    purpose: "What a certificate guarantees, and the evidence from its calibration.",
    content,
    async load(signal, id) {
      content.hidden = id !== shownId; // An address must never show another certificate's report.
      const { certificate, policies } = await getGuarantee(id);
      if (signal.aborted) return 0;
      const suspendedNames = Object.keys(policies).filter((name) => policies[name].status === "suspended");
      renderReport(certificate, suspendedNames); // The report states its suspensions, so a change fetches it again.
      shownId = id;
      content.hidden = false;
      return 10_000;
    },
  });
}
