// Keyboard shortcuts and the dialog that lists them. A shortcut is [keys, description, action].
import { createLabel, formatKey, h, showDialog } from "./dom.js";

const REPEATABLE_KEYS = /^(Arrow|Page|[jk]$)/; // Auto-repeat must not accept a series of captions.
const areLetterShortcutsEnabled = () => localStorage.getItem("letters") !== "off";

export function bindShortcuts(getShortcuts) {
  let prefix = "";
  document.addEventListener("keydown", (event) => {
    const { target } = event;
    if (event.defaultPrevented || event.isComposing || event.key === "Shift" || document.querySelector("dialog[open]"))
      return;
    if (target.matches("textarea, select, input:not([type=radio], [type=checkbox])")) return;
    if (["Enter", " "].includes(event.key) && target.matches("button, a, summary, [type=checkbox]")) return;
    if (target.matches("video") && /^(Enter| |Arrow.*|Home|End)$/.test(event.key)) return; // The player's own keys
    const hasCommandKey = (event.ctrlKey || event.metaKey) && !event.altKey; // AltGr is Ctrl and Alt.
    if (event.altKey && !event.ctrlKey) return;
    const name = hasCommandKey ? `Ctrl+${event.key}` : prefix + event.key;
    const isLetter = !hasCommandKey && event.key.length === 1 && event.key !== " ";
    prefix = name === "g" ? "g " : "";
    const [, , action] = getShortcuts().find(([keys]) => keys.includes(name)) ?? [];
    if (!action || (isLetter && !areLetterShortcutsEnabled())) return;
    event.preventDefault();
    if (!event.repeat || REPEATABLE_KEYS.test(name)) action(name, event);
  });
}

function renderKeys(keys) {
  const isDigitRange = keys.length > 2 && keys.every((name) => /^\d$/.test(name));
  if (isDigitRange) return [h("kbd", keys[0]), "–", h("kbd", keys.at(-1))];
  return keys.map((name) => h("kbd", formatKey(name)));
}

/** `groups` maps a heading to its shortcuts. */
export function showShortcutDialog(groups) {
  const renderGroup = ([title, shortcuts]) =>
    h(
      "section",
      h("h3", title),
      h(
        "dl",
        shortcuts.map(([keys, description]) => h("div", h("dt", description), h("dd", renderKeys(keys)))),
      ),
    );
  const onchange = ({ target }) => localStorage.setItem("letters", target.checked ? "on" : "off");
  const letterToggle = createLabel(
    "Use letters and digits as shortcuts",
    h("input", { type: "checkbox", checked: areLetterShortcutsEnabled(), onchange }),
  );
  const nonEmptyGroups = Object.entries(groups).filter(([, shortcuts]) => shortcuts.length);
  showDialog("Keyboard shortcuts", h("div.shortcuts", nonEmptyGroups.map(renderGroup)), letterToggle).classList.add(
    "wide",
  );
}
