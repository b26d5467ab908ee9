// DOM construction and shared UI components. Strings are always inserted as text, never parsed as HTML.

/** Create an element: `h("p.muted", {title, onclick}, ...children)`. Null and false values are omitted. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.classList.add(...classes);
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else if (key.startsWith("aria-") ? value != null : value != null && value !== false)
      element.setAttribute(key, value);
  }
  return setChildren(element, ...rest);
}

export function setChildren(element, ...children) {
  element.replaceChildren(...children.flat(2).filter((child) => child != null && child !== false && child !== ""));
  return element;
}

export function saveBlob(blob, fileName) {
  const href = URL.createObjectURL(blob);
  h("a", { href, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

const KEY_LABELS = {
  ArrowLeft: "←",
  ArrowRight: "→",
  ArrowUp: "↑",
  ArrowDown: "↓",
  Escape: "Esc",
  " ": "Space",
  PageUp: "PgUp",
  PageDown: "PgDn",
};
export const formatKey = (name) => KEY_LABELS[name] ?? name.replace(/^[A-Z]$/, "Shift+$&");

export const createButton = (label, onclick, shortcut, variant = "plain") =>
  h(
    `button.${variant}`,
    { type: "button", onclick: () => onclick(), "aria-keyshortcuts": shortcut },
    label,
    shortcut && h("kbd", { "aria-hidden": true }, formatKey(shortcut)),
  );

export const createLabel = (text, input) =>
  ["checkbox", "radio"].includes(input.type) ? h("label.check", input, text) : h("label.field", h("span", text), input);

/** A placeholder for an empty state. */
export const createNotice = (title, text, ...actions) =>
  h("div.notice", h("h2", title), text && h("p", text), actions.some(Boolean) && h("div.actions", actions));
export const createLoadingNotice = (title, text) =>
  h("div.notice", { role: "status" }, h("span.spinner"), h("h2", title), text && h("p", text));
export const createErrorNotice = (title, error, retry) =>
  h(
    "div.notice.failed",
    { role: "alert" },
    h("h2", title),
    h("p", error.message),
    retry && createButton("Try again", retry),
  );

export const formatNumber = (value) => value.toLocaleString("en");
export const formatCount = (value, noun) => `${formatNumber(value)} ${noun}${value === 1 ? "" : "s"}`;
export const formatPercent = (fraction) => `${Math.round(100 * fraction)}%`;

export function createTable(caption, headers, rows) {
  const createRow = ([first, ...cells]) =>
    h(
      "tr",
      h("th", { scope: "row" }, first),
      cells.map((cell) => h("td", cell)),
    );
  const header = h(
    "thead",
    h(
      "tr",
      headers.map((text) => h("th", { scope: "col" }, text)),
    ),
  );
  return h("div.table", h("table", h("caption.visually-hidden", caption), header, h("tbody", rows.map(createRow))));
}

/** Show a modal dialog, which is removed from the DOM when it closes. */
export function showDialog(title, ...children) {
  const header = h(
    "div.dialog-head",
    h("h2", title),
    createButton("Close", () => element.close(), "Escape", "subtle"),
  );
  const element = h("dialog", { "aria-label": title, onclose: () => element.remove() }, header, ...children);
  document.body.append(element);
  element.showModal();
  return element;
}

let toastTimer;
/** Show a message. An `Error` stays until it is dismissed or replaced; other messages time out. */
export function showToast(message, action) {
  const container = document.getElementById("toast"),
    isError = message instanceof Error,
    clear = () => setChildren(container);
  clearTimeout(toastTimer);
  setChildren(
    container,
    h(
      isError ? "p.failed" : "p",
      h("span", isError ? message.message : message),
      isError ? createButton("Dismiss", clear) : action,
    ),
  );
  if (!isError) toastTimer = setTimeout(clear, 5000);
}

/** Announce `text` to screen readers only. */
export const announce = (text) => setChildren(document.getElementById("announcer"), text);

export function debounce(callback, delayMs) {
  let timer;
  return () => {
    clearTimeout(timer);
    timer = setTimeout(callback, delayMs);
  };
}
