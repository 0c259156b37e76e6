// A selector of the served certificate's policies, hidden while there is only one.

import { html } from "../dom.js";
import { field, setOptions } from "./fields.js";

export function policySelector(onchange = () => {}) {
  const select = html.select({ name: "policy", onchange });
  const root = field("Policy", select);
  root.hidden = true;
  return {
    root,
    getName: () => select.value,
    setPolicies(guarantee) {
      const names = Object.keys(guarantee.policies).sort((a, b) => (b === "default") - (a === "default"));
      setOptions(select, names.map((name) => [name, name]));
      root.hidden = names.length < 2;
    },
  };
}
