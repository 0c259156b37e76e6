// Watch: each guarantee's status, the sources of its labels, and the traffic over time.

import { get } from "../api.js";
import { html, setChildrenKeepingFocus, skipUnchanged } from "../dom.js";
import { getGuarantee } from "../components/guarantee.js";
import { polledPage } from "../components/polling.js";
import { panel } from "../components/table.js";
import { exportControl } from "./monitoring/export.js";
import { labelSourcesPanel } from "./monitoring/label-sources.js";
import { settingsForm } from "./monitoring/settings.js";
import { statusPanel } from "./monitoring/status.js";
import { streamsPanel } from "./monitoring/streams.js";
import { trafficPlots } from "./monitoring/traffic.js";

const POLL_INTERVAL_MS = 5000;

export function monitoringPage() {
  const reload = () => page.reload();
  const statusPanels = html.div({ class: "stack loose" });
  const streams = html.div();
  const labelSources = labelSourcesPanel(reload);
  const traffic = trafficPlots(reload);
  const settings = settingsForm(reload);
  let certificate;

  const renderStatuses = skipUnchanged((statuses, guarantee, auditRate) =>
    setChildrenKeepingFocus(statusPanels, statuses.map((status) => statusPanel(certificate, status, guarantee, auditRate, reload))),
  );
  const renderStreams = skipUnchanged((statuses) => setChildrenKeepingFocus(streams, streamsPanel(statuses, reload)));
  const [renderLabelSources, renderTraffic, renderSettings] = [labelSources, traffic, settings].map(({ render }) => skipUnchanged(render));

  const page = polledPage({
    title: "Watch",
    purpose: "Whether the guarantee still holds, and how the service is used.",
    content: [statusPanels, streams, exportControl(() => certificate), labelSources.root, traffic.root, panel("Monitoring settings", settings.root)],
    async load(signal) {
      const [statuses, sources, series, settingValues] = await Promise.all([
        get("v1/admin/guarantees"),
        get("v1/admin/watch/label-sources"),
        get("v1/admin/watch/series", { query: traffic.getQuery() }),
        get("v1/admin/watch/settings"),
      ]);
      const guarantee = await getGuarantee(statuses.certificate);
      if (signal.aborted) return 0;
      certificate = statuses.certificate;
      traffic.setPolicies(Object.keys(guarantee.policies));
      renderStatuses(statuses.guarantees, guarantee, settingValues.audit_rate);
      renderStreams(statuses);
      renderLabelSources(sources);
      renderTraffic(series);
      renderSettings(settingValues);
      return POLL_INTERVAL_MS;
    },
  });
  return page;
}
