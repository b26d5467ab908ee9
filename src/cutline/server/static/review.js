// The Review view: the queue next to the image under review.
import { showBulkAcceptDialog, showReplaceDialog } from "./bulk.js";
import { ReviewCard } from "./card.js";
import {
  announce,
  createButton,
  createErrorNotice,
  createLoadingNotice,
  createNotice,
  debounce,
  formatCount,
  formatNumber,
  h,
  setChildren,
  showToast,
} from "./dom.js";
import { canUndo, saveEdits, undoLastAction } from "./edits.js";
import { showExportDialog } from "./export.js";
import { refreshSuggestions } from "./fields.js";
import { preloadImage } from "./images.js";
import { ReviewQueue } from "./queue.js";
import { emit, on, server } from "./server.js";
import { getUnsavedCount, hasConflict, showUnsavedDialog, withoutUnsavedEdits } from "./unsaved.js";

const TAB_LABELS = {
  draft: "To review",
  accepted: "Accepted",
  written: "Has text",
  waiting: "Waiting",
  failed: "Failed",
};
const EMPTY_MESSAGES = {
  accepted: ["Nothing is accepted yet", "Captions that you accept or edit appear here, the latest first."],
  written: ["No image came with a text", "Texts from the table, from sidecars and from inside the images appear here."],
  waiting: ["No image is waiting for a draft"],
  failed: ["No image has failed"],
};
const [acceptMany, replaceText, exportCaptions, acceptMarked] = [
  showBulkAcceptDialog,
  showReplaceDialog,
  showExportDialog,
  saveMarked,
].map(withoutUnsavedEdits);
const queue = new ReviewQueue(render);
const card = new ReviewCard(selectNextRow, () => queue.element.focus());
const placeholder = h("div.centered"),
  undoButton = createButton("Undo", undoLastAction, "u");
const acceptMarkedButton = createButton("", acceptMarked, null, "primary"),
  unsavedButton = createButton("", showUnsavedDialog, null, "doubt");
const tabs = Object.keys(TAB_LABELS).map((state) =>
  Object.assign(
    createButton([TAB_LABELS[state], h("span")], () => reloadQueue({ state }), null, "segment"),
    { state },
  ),
);
const filterInput = h("input", {
  type: "search",
  placeholder: "Filter",
  "aria-label": "Filter by text or name",
  list: "field-filters",
  onfocus: refreshSuggestions,
  oninput: debounce(() => reloadQueue({ filter_text: filterInput.value.trim() }), 250),
  onkeydown: (event) => event.key === "Enter" && queue.element.focus(),
});
const element = h(
  "section.review",
  h(
    "div.toolbar",
    h("div.segments", { role: "group", "aria-label": "Lists" }, tabs),
    filterInput,
    h("span.spacer"),
    unsavedButton,
    acceptMarkedButton,
    undoButton,
    createButton("Accept many…", acceptMany, "b"),
    createButton("Replace…", replaceText, "f"),
    createButton("Export…", exportCaptions, "o"),
  ),
  h("div.split", queue.element, card.element, placeholder),
);
let loadedVersion, draftChangeCount;

function reloadQueue(filters, firstRow) {
  Object.assign(queue.filters, filters);
  draftChangeCount = server.status.collection.draft_change_count;
  if (document.activeElement !== filterInput) queue.element.focus();
  queue.reload(firstRow);
}

/** Skips rows that no longer belong in the selected list. */
function selectNextRow() {
  const nextIndex = queue.rows.findIndex(
    (row, index) => index > queue.index && (row.state === queue.filters.state || row.state === "draft"),
  );
  queue.select(nextIndex < 0 ? queue.rows.length : nextIndex);
}

function showPlaceholder(content) {
  [card.element.hidden, placeholder.hidden] = [Boolean(content), !content];
  if (placeholder.textContent === (content?.textContent ?? "")) return;
  setChildren(placeholder, content);
  if (content) announce(content.firstChild.textContent);
}

function createEndNotice() {
  const { state, filter_text: filterText } = queue.filters,
    {
      collection: { counts },
      tasks,
      paused,
    } = server.status;
  const restartButton = createButton("Back to the first", () => reloadQueue());
  if (queue.error) return createErrorNotice("The list cannot be fetched", queue.error, reloadQueue);
  if (!queue.isExhausted) return createLoadingNotice("Loading");
  if (filterText || state !== "draft") {
    return queue.rows.length
      ? createNotice("That was the last", null, restartButton)
      : createNotice(...(filterText ? ["Nothing matches the filter"] : EMPTY_MESSAGES[state]));
  }
  if (counts.waiting && tasks.drafting.label && !paused) {
    return createLoadingNotice(
      tasks.drafting.total ? "Drafting" : "Loading the model",
      "Captions appear here as they are written.",
    );
  }
  if (counts.draft && queue.isFetching) return createLoadingNotice("Loading");
  if (counts.draft)
    return createNotice("That was the last", `${formatCount(counts.draft, "draft")} still to review.`, restartButton);
  if (counts.waiting)
    return createNotice(
      "Drafting has stopped",
      "You can write captions yourself.",
      createButton("Show those waiting", () => reloadQueue({ state: "waiting" })),
    );
  return createNotice(
    "Every image has a human caption",
    "Train a model on them, or write them to your files.",
    createButton("Train", () => emit("navigate", ["Train"]), null, "primary"),
    createButton("Export…", exportCaptions),
  );
}

function render() {
  const { counts } = server.status.collection;
  for (const tab of tabs) {
    tab.ariaPressed = tab.state === queue.filters.state;
    tab.hidden = !counts[tab.state] && !["draft", "accepted", queue.filters.state].includes(tab.state);
    tab.lastChild.textContent = formatNumber(counts[tab.state]);
  }
  undoButton.disabled = !canUndo();
  setChildren(unsavedButton, `${formatNumber(getUnsavedCount())} not saved`).hidden = !getUnsavedCount();
  acceptMarkedButton.hidden = !queue.markedIds.size;
  setChildren(acceptMarkedButton, `Accept ${formatNumber(queue.markedIds.size)} marked`);
  if (queue.current?.id !== card.row?.id && queue.rows[queue.index + 1]) preloadImage(queue.rows[queue.index + 1]);
  card.show(queue.current ?? null);
  showPlaceholder(!queue.current && createEndNotice());
}

async function saveMarked() {
  const rows = queue.rows.filter((row) => queue.markedIds.has(row.id) && row.text && row.state !== "accepted");
  const lastMarkedIndex = queue.rows.findLastIndex((row) => queue.markedIds.has(row.id));
  try {
    await (rows.length ? saveEdits(rows, "Accepted") : showToast("Mark some drafts first, with x."));
    queue.markedIds.clear();
    queue.select(Math.max(queue.index, lastMarkedIndex + 1));
    queue.element.focus();
  } catch (error) {
    showToast(error);
  }
}

function update(status, firstRow) {
  const { counts, load_count: loadCount } = status.collection,
    version = JSON.stringify([status.model, status.preset, status.prompt, loadCount]);
  // A reload moves the focus, so the rest of a caption that is being typed would trigger shortcuts.
  if ((version !== loadedVersion && !card.isEditing) || firstRow) {
    const hasOnlyTexts = !loadedVersion && !counts.draft && !counts.waiting && counts.written;
    loadedVersion = version;
    reloadQueue(hasOnlyTexts ? { state: "written" } : {}, firstRow);
  } else {
    if (status.collection.draft_change_count !== draftChangeCount && queue.refresh())
      draftChangeCount = status.collection.draft_change_count;
    render();
  }
}

on("rows-changed", (rows) => {
  if (rows.length > 1) draftChangeCount = null; // After a bulk action, the rest of the list is fetched again.
  queue.updateRows(rows);
});
on("filter", (text) => reloadQueue({ filter_text: (filterInput.value = text) }));
on("edit-undone", (row) => {
  const index = queue.rows.findIndex((other) => other.id === row.id);
  if (index >= 0) queue.select(index);
  else if (element.isConnected) reloadQueue({}, row);
});

const withCard = (action) => (name) => card.row && action(name);
const createMoveAction = (offset) => (name, event) => {
  const targetIndex = Math.max(0, Math.min(queue.rows.length - 1, queue.index + offset));
  if (event.shiftKey) queue.mark(queue.index, targetIndex, true);
  queue.element.focus();
  queue.select(event.shiftKey ? targetIndex : queue.index + offset);
};

export const reviewView = {
  element,
  needsTexts: true,
  update,
  enter(status, row) {
    update(status, row);
    if (queue.current) queue.select(queue.index);
    queue.element.focus();
  },
  keys: [
    [["Enter", "a"], "Accept and go to the next", withCard(() => card.accept())],
    [["e"], "Edit; Enter saves, Esc discards", withCard(() => card.focusEditor())],
    [["t"], "Edit the keywords, text and attributes", withCard(() => card.fields.focus())],
    [
      [..."123456789"],
      "Accept that alternative",
      withCard((digit) => card.row.alternatives[digit - 1] && card.accept(card.row.alternatives[digit - 1])),
    ],
    [["j", "ArrowDown"], "Next", createMoveAction(1)],
    [["k", "ArrowUp"], "Previous", createMoveAction(-1)],
    [["x", " "], "Mark; so does Shift with an arrow", () => queue.mark(queue.index)],
    [["A"], "Accept the marked", acceptMarked],
    [
      ["Escape"],
      "Unmark all",
      () => (card.row && hasConflict(card.row) ? card.discardEdit() : queue.mark(0, queue.rows.length, false)),
    ],
    [["Backspace"], "Withdraw an acceptance", withCard(() => card.withdraw())],
    [["u", "Ctrl+z"], "Undo", undoLastAction],
    [["h"], "Show the caption’s history", withCard(() => card.showHistory())],
    [["b"], "Accept all above a confidence", acceptMany],
    [["f"], "Find and replace", replaceText],
    [["o"], "Export", exportCaptions],
    [["w"], "Explain the caption", withCard(() => card.explain())],
    [["/"], "Filter", () => filterInput.select()],
  ],
};
