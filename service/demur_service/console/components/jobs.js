// What calibrations and slides have in common as jobs.

import { badge } from "./badges.js";

const TONE_BY_STATUS = { queued: "plain", running: "busy", succeeded: "good", failed: "bad" };

export const jobBadge = (status, text) => badge(TONE_BY_STATUS[status], text);
export const isUnfinished = ({ status }) => status === "queued" || status === "running";
