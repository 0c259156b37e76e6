// An image whose request needs the API key, which an `img` element cannot send.

import { getBlob, Problem } from "../api.js";
import { html } from "../dom.js";

/** Resolves to the decoded `img`. Rejects with a Problem if it cannot be fetched or decoded. */
export async function loadImage(path, alt) {
  const url = URL.createObjectURL(await getBlob(path));
  const image = html.img({ src: url, alt });
  try {
    await image.decode();
  } catch {
    throw new Problem(0, { detail: "The browser could not decode the image." });
  } finally {
    URL.revokeObjectURL(url);
  }
  return image;
}
