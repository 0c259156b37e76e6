// Signing in with an API key.

import { session } from "../api.js";
import { html, setChildren } from "../dom.js";
import { field } from "../components/fields.js";
import { showError } from "../components/notices.js";

const { button, code, div, form, h1, input, p } = html;

/** `authenticate()` tests the session's key, and passes any Problem to this page's `showError`. */
export function signInPage(authenticate) {
  const outlet = div();
  const keyInput = input({
    type: "password",
    required: true,
    autocomplete: "off",
    pattern: "\\s*[!-~][ -~]*\\s*",
    title: "A key has only ASCII letters, digits and signs.",
  });

  function onsubmit(event) {
    event.preventDefault();
    session.setKey(keyInput.value.trim());
    keyInput.value = "";
    setChildren(outlet);
    authenticate();
  }

  const root = form(
    { class: "panel stack sign-in", onsubmit },
    h1("Sign in"),
    p("demur answers where a certified error rate holds, and abstains everywhere else."),
    field("API key", keyInput, "It stays in this tab, until you close it or sign out."),
    outlet,
    button({ class: "primary" }, "Sign in"),
    p(
      { class: "note" },
      "Ask an admin for a key. The service printed the first admin key when it first started. To create another, run ",
      code("demur keys create --role admin --home DIRECTORY"),
      " on its machine or in its container, with the home directory that the service uses, and its ",
      code("DEMUR_DATABASE_URL"),
      " if it has one.",
    ),
  );
  return { title: "Sign in", root, enter: () => keyInput.focus(), showError: (problem) => showError(outlet, problem, authenticate) };
}
