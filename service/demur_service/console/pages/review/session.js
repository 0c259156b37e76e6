// One reviewer's position: the displayed image, the leased image, and those already labelled or skipped.

import { createRandomId, get, post, sendKeepaliveRequest } from "../../api.js";

const SESSION_STORAGE_NAME = "demur.review-session";
/** With the one image labelled last, the most that a lease request may list in `skip`. */
const MAX_SKIPPED_ITEMS = 999;

/** The id survives a reload, so the tab keeps its lease even if the release was lost. */
function getSessionId() {
  if (!sessionStorage.getItem(SESSION_STORAGE_NAME)) {
    sessionStorage.setItem(SESSION_STORAGE_NAME, createRandomId());
  }
  return sessionStorage.getItem(SESSION_STORAGE_NAME);
}

export class ReviewSession {
  /** The displayed image. Only the reviewer replaces it: a poll never does. */
  current = null;
  /** The images labelled or skipped, most recent first. */
  history = [];
  waitingCount = 0;
  /** Of those, the images that are leased first. */
  priorityCount = 0;
  /** Whether `current` is null only because the next lease has not arrived. */
  isLoading = true;
  /** Whether another reviewer has leased or labelled `current` since it was displayed. */
  isLeaseLost = false;
  #leased = null;
  #lastRequest = Promise.resolve();

  get labelledItems() {
    return this.history.filter((item) => item.label);
  }

  get skippedItems() {
    return this.history.filter((item) => !item.label && item !== this.current).slice(0, MAX_SKIPPED_ITEMS);
  }

  /** Replace the history by this key's latest labels. */
  async loadHistory() {
    this.history = (await get("v1/reviews/labelled")).cases;
  }

  /** Renew the lease, or lease the next image. Nothing changes if `signal` is aborted meanwhile. */
  async renewLease(sampledOnly, signal) {
    // In sequence, or a slow earlier request would replace the newer lease.
    await this.#lastRequest;
    if (signal.aborted) return;
    const unlabelled = this.current?.label ? null : this.current;
    // The queue may lag behind a label that was just saved.
    const skip = [...this.skippedItems, ...this.labelledItems.slice(0, 1)].map(({ id }) => id);
    const json = { session: getSessionId(), drawn_only: sampledOnly, prefer: (unlabelled ?? this.#leased)?.id, skip };
    const request = post("v1/reviews/lease", { json });
    this.#lastRequest = Promise.allSettled([request]);
    const lease = await request;
    if (signal.aborted) return;
    this.#leased = lease.case;
    this.waitingCount = lease.waiting;
    this.priorityCount = lease.priority;
    this.isLeaseLost = Boolean(unlabelled) && unlabelled.id !== lease.case?.id;
    this.isLoading = false;
    this.current ??= lease.case;
  }

  releaseLease() {
    sendKeepaliveRequest("DELETE", `v1/reviews/lease?session=${getSessionId()}`);
  }

  /** Save a label. Rejects with the Problem `label_conflict` unless the image's label is `previousLabel`. */
  async saveLabel(item, label, subgroups, previousLabel) {
    await post("v1/feedback", { json: { id: item.id, label, subgroups, previous_label: previousLabel } });
    this.#addToHistory(Object.assign(item, { label, subgroups }));
  }

  /** Display `item`, or with null the next leased image. */
  select(item) {
    Object.assign(this, { current: item, isLoading: !item, isLeaseLost: false });
  }

  skip() {
    if (this.current && !this.current.label) this.#addToHistory(this.current);
    this.select(null);
  }

  goBack() {
    const previous = this.history[this.history.findIndex(({ id }) => id === this.current?.id) + 1];
    if (previous) this.select(previous);
  }

  /** Select the oldest available image, skipped ones included. */
  restart() {
    this.history = this.labelledItems;
    this.#leased = null;
    this.select(null);
  }

  #addToHistory(item) {
    this.history = [item, ...this.history.filter(({ id }) => id !== item.id)];
  }
}
