// The entry point: routing between views, global shortcuts, the theme, and file drop.
import { statusBar } from "./activity.js";
import { createButton, createErrorNotice, createLoadingNotice, createNotice, h, setChildren } from "./dom.js";
import { explainView } from "./explain.js";
import { bindShortcuts, showShortcutDialog } from "./keys.js";
import { libraryView } from "./library.js";
import { presetButton, showPresetDialog } from "./preset.js";
import { rateView } from "./rate.js";
import { reviewView } from "./review.js";
import { getRoute } from "./route.js";
import { emit, on, pollStatus, rescanCollection, server } from "./server.js";
import { trainView } from "./train.js";
import { showUploadDialog } from "./uploads.js";

// A view has an `element`, `keys` (its shortcuts), and `enter` and `update`, which are called only while it is active.
const views = { Library: libraryView, Review: reviewView, Train: trainView, Explain: explainView, Rate: rateView };
const VIEW_KEYS = { Library: "l", Review: "r", Train: "t", Explain: "e", Rate: "a" };
const main = document.querySelector("main"),
  placeholder = h("section.centered");
const links = Object.keys(views).map((name) => h("a", { href: `#${name.toLowerCase()}` }, name));
let viewName, activeView, pendingSubject;

function createBlockingNotice({ collection, tasks }) {
  if (!views[viewName].needsTexts) return null;
  if (!collection)
    return createNotice(
      "No collection is open",
      `${viewName} works on a directory or a table. Start the server as: cutline serve DIRECTORY`,
    );
  if (collection.has_texts) return null;
  const { error } = tasks.reading;
  return error
    ? createErrorNotice("The collection cannot be read", new Error(error), rescanCollection)
    : createLoadingNotice("Reading the collection’s texts");
}

function render() {
  const { status } = server,
    view = views[viewName];
  if (!status) return;
  const blockingNotice = createBlockingNotice(status);
  if (blockingNotice) {
    activeView = null;
    if (placeholder.textContent !== blockingNotice.textContent) setChildren(placeholder, blockingNotice);
    if (!placeholder.isConnected) setChildren(main, placeholder);
  } else if (activeView === view) {
    view.update(status);
  } else {
    setChildren(main, h("h1.visually-hidden", viewName), view.element);
    (activeView = view).enter(status, pendingSubject);
    pendingSubject = undefined;
  }
}

function applyRoute() {
  viewName = Object.keys(views).find((name) => name.toLowerCase() === getRoute().view) ?? "Library";
  for (const link of links) link.ariaCurrent = link.textContent === viewName ? "page" : null;
  document.title = `${viewName} · Cutline`;
  activeView = null;
  render();
}

on("navigate", ([view, subject]) => {
  pendingSubject = subject;
  if (view !== viewName) history.pushState(null, "", `#${view.toLowerCase()}`);
  applyRoute();
});

function toggleTheme() {
  const systemTheme = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const theme = (document.documentElement.dataset.theme || systemTheme) === "dark" ? "light" : "dark";
  localStorage.setItem("theme", (document.documentElement.dataset.theme = theme === systemTheme ? "" : theme));
}

function showShortcuts() {
  const viewShortcuts = Object.fromEntries(Object.entries(views).map(([title, view]) => [title, view.keys]));
  showShortcutDialog({ [viewName]: views[viewName].keys, Everywhere: globalShortcuts, ...viewShortcuts });
}

const globalShortcuts = [
  ...Object.entries(VIEW_KEYS).map(([view, letter]) => [
    [`g ${letter}`],
    `Go to ${view}`,
    () => emit("navigate", [view]),
  ]),
  [["P"], "Select the preset and the prompt", showPresetDialog],
  [["T"], "Toggle the theme", toggleTheme],
  [["?"], "Show the shortcuts", showShortcuts],
];

// Images that are dropped or pasted anywhere are captioned. A single one is explained if the Explain view is active.
function handleFiles(event, files) {
  if (!files.length) return;
  event.preventDefault();
  if (files.length > 1) showUploadDialog([...files]);
  else emit("navigate", [viewName === "Explain" ? viewName : "Library", files[0]]);
}
addEventListener("dragover", (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.add("dropping");
});
for (const type of ["dragleave", "drop"]) addEventListener(type, () => document.body.classList.remove("dropping"));
addEventListener("drop", (event) => handleFiles(event, event.dataTransfer.files));
addEventListener("paste", (event) => event.target.matches("textarea") || handleFiles(event, event.clipboardData.files));

document.documentElement.dataset.theme = localStorage.getItem("theme") ?? "";
setChildren(document.querySelector("nav"), links);
setChildren(
  document.querySelector(".tools"),
  statusBar,
  presetButton,
  createButton("Theme", toggleTheme, null, "subtle"),
  createButton("Keys", showShortcuts, "?", "subtle"),
);
setChildren(main, h("section.centered", createLoadingNotice("Connecting")));
bindShortcuts(() => [...globalShortcuts, ...(activeView?.keys ?? [])]);
addEventListener("hashchange", applyRoute);
on("status", ({ collection }) => {
  setChildren(document.getElementById("collection"), collection?.name ?? "Cutline");
  render();
});
applyRoute();
pollStatus();
