// Site: the steps from a site's own traffic to a certificate for that site.

import { get } from "../api.js";
import { html, setChildrenKeepingFocus, skipUnchanged } from "../dom.js";
import { getGuarantee } from "../components/guarantee.js";
import { polledPage } from "../components/polling.js";
import { panel } from "../components/table.js";
import { sampleForm } from "./site/form.js";
import { isEnded, samplePanel } from "./site/steps.js";

const POLL_INTERVAL_MS = 2000;
const MAX_ACTIVATED_SAMPLES = 3;

export function sitePage() {
  const reload = () => page.reload();
  const form = sampleForm(showStartedSample);
  const formPanel = panel("Start a sample", form.root);
  const anotherButton = html.button({ onclick: () => setFormShown(true) }, "Start another sample");
  const samplePanels = html.div({ class: "stack loose" });
  const panelById = new Map();
  let isEntering = true;

  const renderPanels = skipUnchanged((ids) => setChildrenKeepingFocus(samplePanels, ids.map((id) => panelById.get(id).root)));

  function setFormShown(isShown) {
    [formPanel.hidden, anotherButton.parentNode.hidden] = [!isShown, isShown];
    if (isShown && !isEntering) formPanel.querySelector("select").focus();
  }

  function showStartedSample() {
    setFormShown(false);
    reload();
  }

  const page = polledPage({
    title: "Certify at a site",
    purpose: "A certificate does not cover another laboratory, scanner or stain. Calibrate on that site’s own images.",
    content: [samplePanels, html.div(anotherButton), formPanel],
    onEnter: () => (isEntering = true),
    async load(signal, keyId) {
      const [{ samples }, { keys }] = await Promise.all([get("v1/admin/site-samples"), get("v1/admin/keys")]);
      if (isEntering) await form.load(keys, keyId);
      const openSamples = samples.filter((sample) => !isEnded(sample));
      const shownSamples = [...openSamples, ...samples.filter(({ status }) => status === "activated").slice(0, MAX_ACTIVATED_SAMPLES)];
      const guarantees = await Promise.all(shownSamples.map(({ status, certificate }) => status === "certified" && getGuarantee(certificate)));
      if (signal.aborted) return 0;
      shownSamples.forEach((sample, index) => {
        if (!panelById.has(sample.id)) panelById.set(sample.id, samplePanel(sample, keys.find(({ id }) => id === sample.key), reload));
        panelById.get(sample.id).render(sample, guarantees[index]);
      });
      renderPanels(shownSamples.map(({ id }) => id));
      // From a drifted key, the form is shown unless that key is being sampled.
      if (isEntering) setFormShown(!openSamples.some(({ key }) => !keyId || key === keyId));
      isEntering = false;
      return POLL_INTERVAL_MS;
    },
  });
  return page;
}
