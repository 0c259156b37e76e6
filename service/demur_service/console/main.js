// The frame around the pages: authentication, routing and the header.
//
// A page is a function that returns `{title, root, enter}`. It is built once, so that its results
// and forms persist while another is shown. `enter(signal, argument)` runs on each visit, and the
// signal aborts when the visit ends.

import { get, session } from "./api.js";
import { html, setChildren } from "./dom.js";
import { formatIdentifier } from "./format.js";
import { confirmAction } from "./components/actions.js";
import { clearSelectedDeployment, deploymentSelector } from "./components/deployment-selector.js";
import { pollServiceStatus } from "./components/service-status.js";
import { discardPendingUploads, hasPendingUploads } from "./components/uploads.js";
import { calibratePage } from "./pages/calibrate.js";
import { deploymentsPage } from "./pages/deployments.js";
import { keysPage } from "./pages/keys.js";
import { predictPage } from "./pages/predict.js";
import { reportPage } from "./pages/report.js";
import { reviewPage } from "./pages/review.js";
import { signInPage } from "./pages/sign-in.js";
import { sitePage } from "./pages/site.js";
import { slidesPage } from "./pages/slides.js";
import { monitoringPage } from "./pages/monitoring.js";

/** `roles` only hides pages from the navigation: the service enforces access. */
const ROUTES = [
  { name: "try", build: predictPage, roles: ["admin", "client"] },
  { name: "calibrate", build: calibratePage, roles: ["admin"] },
  { name: "report", build: reportPage, roles: ["admin"], parent: "calibrate" },
  { name: "review", build: reviewPage, roles: ["admin", "reviewer"] },
  { name: "watch", build: monitoringPage, roles: ["admin"] },
  { name: "site", build: sitePage, roles: ["admin"] },
  { name: "slides", build: slidesPage, roles: ["admin", "client"] },
  { name: "deployments", build: deploymentsPage, roles: ["admin"] },
  { name: "keys", build: keysPage, roles: ["admin"] },
];

const [main, nav, keyName, signOutButton, skipButton, readiness] = ["main", "nav", "#caller", "#sign-out", "#skip", "#readiness"].map(
  (selector) => document.querySelector(selector),
);
const refreshStatus = pollServiceStatus(readiness);
const pageByRoute = new Map();
const signIn = signInPage(authenticate);
const updateDeployment = deploymentSelector(document.querySelector("#deployment"));
let key = null;
let visitController = new AbortController();
let allowedRoutes = [];

/** Look up this tab's key, and open the pages of its role. */
async function authenticate() {
  try {
    key = await get("v1/key");
    await updateDeployment(key);
    if (session.deployment) refreshStatus();
    const { id, name, role, rate_per_minute } = key;
    Object.assign(session, { keyId: id, ratePerMinute: rate_per_minute });
    allowedRoutes = ROUTES.filter(({ roles }) => roles.includes(role));
    setChildren(keyName, html.bdi(name));
    showPage();
  } catch (problem) {
    showSignIn(problem);
  }
}

function showSignIn(problem) {
  allowedRoutes = [];
  updateDeployment((key = null));
  pageByRoute.clear();
  discardPendingUploads();
  setChildren(keyName);
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  signIn.showError(problem);
  showPage();
}

function showPage() {
  const [, routeName, argument] = location.hash.split("/");
  const route = allowedRoutes.find(({ name }) => name === routeName) ?? allowedRoutes[0];
  if (route && !pageByRoute.has(route)) pageByRoute.set(route, route.build());
  const page = route ? pageByRoute.get(route) : signIn;

  const link = ({ name }) => html.a({ href: `#/${name}`, "aria-current": name === (route.parent ?? route.name) && "page" }, formatIdentifier(name));
  signOutButton.hidden = !route;
  document.title = `${page.title} · demur`;
  if (!page.root.isConnected) {
    setChildren(nav, allowedRoutes.filter(({ parent }) => !parent).map(link));
    setChildren(main, page.root).focus({ preventScroll: true });
    scrollTo(0, 0);
  }
  visitController.abort();
  visitController = new AbortController();
  page.enter(visitController.signal, argument);
}

function signOut() {
  visitController.abort(); // First, since a page may need the key to release what it holds.
  discardPendingUploads();
  session.clearKey();
  clearSelectedDeployment();
  location.reload(); // This also drops every image and secret that the pages hold.
}

function confirmSignOut() {
  const content = html.p("An upload is unfinished. Signing out discards it.");
  confirmAction({ title: "Sign out?", content, confirmLabel: "Sign out", onConfirm: signOut });
}

session.addEventListener("unauthorized", ({ detail: problem }) => {
  if (!session.getKey()) return; // Other requests in flight would overwrite the first error.
  session.clearKey();
  showSignIn(problem);
});
// After a failure the selector keeps its options; the page reports the cause.
session.addEventListener("change", () => updateDeployment(key).catch(() => {}));
signOutButton.addEventListener("click", () => (hasPendingUploads() ? confirmSignOut() : signOut()));
skipButton.addEventListener("click", () => main.focus());
addEventListener("hashchange", showPage);
// A file dropped outside a drop zone would otherwise replace the console.
for (const type of ["dragover", "drop"]) {
  addEventListener(type, (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
}

if (session.getKey()) authenticate();
else showPage();
