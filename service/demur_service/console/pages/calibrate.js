// Calibrate: start a job, follow it, compare its certificate with the served one, and switch.

import { get, post, session } from "../api.js";
import { html, setChildren, setChildrenKeepingFocus, skipUnchanged } from "../dom.js";
import { formatShortId } from "../format.js";
import { confirmAction, createActionHandler } from "../components/actions.js";
import { getGuarantee, guaranteeCard } from "../components/guarantee.js";
import { isUnfinished } from "../components/jobs.js";
import { notice } from "../components/notices.js";
import { polledPage } from "../components/polling.js";
import { panel } from "../components/table.js";
import { certificateTable } from "./calibrate/certificates.js";
import { activationWarnings, comparison } from "./calibrate/comparison.js";
import { calibrationForm } from "./calibrate/form.js";
import { importZone } from "./calibrate/import.js";
import { jobList } from "./calibrate/jobs.js";

const { code, div, p } = html;
const CERTIFICATES_PATH = "v1/admin/certificates";

export function calibratePage() {
  const [jobs, certificates, comparisonOutlet] = [div(), div(), div({ class: "stack" })];
  const outlet = div({ role: "status" });
  const comparisonPanel = panel("Compare", comparisonOutlet);
  comparisonPanel.tabIndex = -1;
  const form = calibrationForm(() => page.reload());
  const certificateById = new Map();
  let metrics, shownId, served;

  /** A certificate never changes, so it is fetched once. Its guarantee can be suspended. */
  async function getDetails(id) {
    if (!certificateById.has(id)) {
      const certificate = await get(`${CERTIFICATES_PATH}/${id}`);
      delete certificate.data.image_fingerprints; // Megabytes that every poll would compare.
      certificateById.set(id, certificate);
    }
    return { certificate: certificateById.get(id), guarantee: await getGuarantee(id) };
  }

  const createActivateHandler = (id, verb) =>
    createActionHandler(outlet, async () => {
      const { certificate, guarantee } = await getDetails(id);
      const content = [
        p("Every new request", session.deployment && [" to ", html.b(session.deployment)], " is then decided under this guarantee. You can switch back at any time."),
        activationWarnings({ certificate }, served),
        Object.keys(guarantee.policies).map((name) => guaranteeCard(guarantee, name)),
      ];
      const onConfirm = () => post(`${CERTIFICATES_PATH}/${id}/activate`);
      if (!(await confirmAction({ title: `Serve certificate ${formatShortId(id)}?`, content, confirmLabel: verb, onConfirm }))) return;
      setChildren(outlet, notice("good", "Certificate ", code(formatShortId(id)), " is now served."));
      page.reload();
    });

  function revealComparison() {
    comparisonPanel.focus({ preventScroll: true });
    comparisonPanel.scrollIntoView();
  }

  const renderJobs = skipUnchanged((list) => setChildrenKeepingFocus(jobs, jobList(list, form.getMetricTitle)));
  const renderCertificates = skipUnchanged((...lists) => setChildrenKeepingFocus(certificates, certificateTable(...lists, { createActivateHandler, outlet, getMetricTitle: form.getMetricTitle })));
  const renderModels = skipUnchanged(form.setModels);
  const renderComparison = skipUnchanged((selected, active) => {
    comparisonPanel.hidden = !selected;
    setChildrenKeepingFocus(comparisonOutlet, selected && comparison(selected, active, metrics, createActivateHandler));
  });

  const page = polledPage({
    title: "Calibrate",
    purpose: "Certify error rates on labelled images that the model has never seen, then choose what is served.",
    content: [
      div({ class: "split" }, panel("New calibration", form.root), div({ class: "beside" }, panel("Jobs", jobs))),
      comparisonPanel,
      outlet,
      panel("Certificates", certificates, importZone(() => page.reload())),
    ],
    async load(signal, selectedId) {
      if (!metrics) {
        const response = await get("v1/admin/targets");
        if (signal.aborted) return 0;
        form.setMetrics((metrics = response.targets));
      }
      const [{ calibrations }, { certificates: summaries }, { activations }, { models }] = await Promise.all(
        ["calibrations", "certificates", "activations", "models"].map((name) => get(`v1/admin/${name}`)),
      );
      const [selected, active] = await Promise.all(
        [summaries.find(({ id }) => id === selectedId), summaries.find((each) => each.active)].map((each) => each && getDetails(each.id)),
      );
      if (signal.aborted) return 0;
      served = active;
      renderJobs(calibrations);
      renderModels(models);
      renderCertificates(summaries, activations, models);
      renderComparison(selected, served);
      if (selected && selectedId !== shownId) requestAnimationFrame(revealComparison);
      shownId = selectedId;
      return calibrations.some(isUnfinished) ? 700 : 10_000;
    },
  });
  return page;
}
