// The Library view: all images, or search results.
import {
  createButton,
  createErrorNotice,
  createLoadingNotice,
  createNotice,
  formatCount,
  formatNumber,
  h,
  setChildren,
  showToast,
} from "./dom.js";
import { VirtualGrid } from "./grid.js";
import { Inspector } from "./inspector.js";
import { PagedRows } from "./paged.js";
import { createFilePicker } from "./images.js";
import { SearchBar } from "./query.js";
import { getRoute, setRouteParameters } from "./route.js";
import { createSignalFactory, emit, get, on, post, rescanCollection, server } from "./server.js";
import { showUploadDialog } from "./uploads.js";

const MAX_RESULTS = 300,
  MAX_ROWS_PER_REQUEST = 500;
const grid = new VirtualGrid(inspectSelection);
const allRows = new PagedRows(handlePageLoad),
  searchBar = new SearchBar(runSearch),
  nextSignal = createSignalFactory();
const inspector = new Inspector(
  (image) => searchBar.searchSimilar(image),
  () => grid.element.focus(),
);
const pickFile = createFilePicker(
  (...files) => (files.length > 1 ? showUploadDialog(files) : inspector.show(files[0])),
  true,
);
const summary = h("p.summary", { role: "status" }),
  overlay = h("div.overlay");
const toolbar = h(
  "div.toolbar",
  searchBar.element,
  h("span.spacer"),
  createButton("Caption an image…", pickFile, "o"),
  createButton("Duplicates", () => searchBar.clear(true), "d"),
  createButton("Rescan", startRescan),
);
const summaryBar = h("div.summary-bar", searchBar.chips, summary);
const element = h(
  "section.library",
  toolbar,
  summaryBar,
  h("div.split", h("div.pane", grid.element, overlay), inspector.element),
);
let collectionVersion = "",
  searchedCount = null,
  isAwaitingRow = false,
  loadCount = null,
  rescanLoadCount = null, // The load count when the user requested a rescan that has not finished yet.
  selectedId = null; // Unlike `grid.index`, this survives a change of the rows.

function inspectSelection() {
  const row = grid.source.at(grid.index);
  [isAwaitingRow, selectedId] = [!row, row?.id];
  if (row) inspector.show(row);
}

function handlePageLoad() {
  grid.render();
  if (grid.source === allRows && grid.index >= 0 && isAwaitingRow) inspectSelection();
}

async function relocateSelection() {
  const id = selectedId,
    index = await get(`/app/images/${id}/index`).catch(() => -1);
  if (id !== selectedId || grid.source !== allRows || grid.index < 0) return;
  grid.index = index;
  grid.render();
}

function startRescan() {
  rescanLoadCount = server.status.collection.load_count;
  rescanCollection().catch(showToast);
}

on("status", ({ collection, tasks }) => {
  if (rescanLoadCount === null || rescanLoadCount === collection.load_count || tasks.reading.label) return;
  rescanLoadCount = null;
  const { added_count: added, removed_count: removed, changed_text_count: changed } = collection.last_scan;
  const changes = [
    [added, "added"],
    [removed, "removed"],
    [changed, "with a changed text"],
  ]
    .filter(([count]) => count)
    .map(([count, label]) => `${formatNumber(count)} ${label}`);
  showToast(`Found ${formatCount(collection.image_count, "image")}: ${changes.join(", ") || "none added or removed"}.`);
});

const setSummary = (text) => summary.textContent === text || setChildren(summary, text);

function showAll() {
  const { collection, tasks } = server.status,
    { error } = tasks.reading;
  grid.show(allRows, grid.source === allRows);
  setSummary(
    searchBar.modifiers.length
      ? "More and Less adjust a search: add some words or an image."
      : formatCount(allRows.length, "image"),
  );
  const emptyNotice = error
    ? createErrorNotice("The collection cannot be read", new Error(error), rescanCollection)
    : collection.has_texts
      ? createNotice("No images to show", tasks.reading.notes.join(" "))
      : createLoadingNotice("Reading the collection");
  if (allRows.length || overlay.textContent !== emptyNotice.textContent)
    setChildren(overlay, !allRows.length && emptyNotice);
}

/** Write the query to the URL, unless another view is active. */
function storeQuery() {
  if (element.isConnected && `${getRoute().parameters}` !== `${searchBar.parameters}`)
    setRouteParameters(searchBar.parameters);
}

function formatMatches(rows, scopeLabel) {
  const [clearCount, weakCount, otherCount] = ["clear", "weak", "none"].map(
    (level) => rows.filter((row) => row.match === level).length,
  );
  const formatMatchCount = (count, level) => count && `${formatNumber(count)} ${level} match${count > 1 ? "es" : ""}`;
  const counts = [formatMatchCount(clearCount, "clear"), formatMatchCount(weakCount, "weak")].filter(Boolean);
  if (!counts.length) return `Nothing matches in ${scopeLabel}. These are the nearest.`;
  if (otherCount) return `${counts.join(" and ")} in ${scopeLabel}. The dimmed images do not match.`;
  return `${counts.join(" and ")} in ${rows.length === MAX_RESULTS ? `the top ${MAX_RESULTS} of ` : ""}${scopeLabel}`;
}

function formatDuplicates(rows, scopeLabel) {
  if (!rows.length) return `No duplicates in ${scopeLabel}`;
  const groups = formatCount(rows.at(-1).group, "group");
  return `${groups} of duplicates in ${scopeLabel}. Each starts with its largest uncropped version.`;
}

async function runSearch(isSubmitted, isRefresh) {
  const signal = nextSignal();
  storeQuery();
  if (isSubmitted) grid.element.focus();
  if (searchBar.isEmpty || !server.status.collection.image_count) return ((searchedCount = null), showAll());
  const body = searchBar.queryImage instanceof Blob ? searchBar.queryImage : null,
    { showsDuplicates } = searchBar;
  if (!isRefresh) setSummary(showsDuplicates ? "Comparing images…" : "Searching…");
  searchedCount = server.status.collection.indexed_count;
  try {
    const result = showsDuplicates
        ? await get("/app/duplicates", signal)
        : await post(`/app/search?top=${MAX_RESULTS}&${searchBar.parameters}`, body, signal),
      { collection, tasks } = server.status;
    searchedCount = result.indexed_count; // Lower than the last status said, if a rescan is updating the index.
    const scopeLabel =
      tasks.indexing.label && result.indexed_count < collection.image_count
        ? `the ${formatNumber(result.indexed_count)} indexed so far`
        : formatCount(result.indexed_count, "image");
    if (grid.index >= 0) grid.index = result.rows.findIndex((row) => row.id === selectedId);
    grid.show(result.rows, isRefresh);
    updateRows(result.rows);
    setChildren(overlay);
    setSummary((showsDuplicates ? formatDuplicates : formatMatches)(result.rows, scopeLabel));
  } catch (error) {
    if (signal.aborted) return;
    if (error.status === 503) searchedCount = 0;
    const { reading, indexing } = server.status.tasks,
      isPreparing = error.status === 503 && (reading.label || indexing.label);
    grid.show([]);
    setSummary("");
    setChildren(
      overlay,
      isPreparing
        ? createLoadingNotice("Preparing search", "The results will appear automatically.")
        : createErrorNotice("The search failed", error, runSearch),
    );
  }
}

function update({ collection, tasks }) {
  if (!collection) return;
  const version = [
    collection.image_count,
    collection.load_count,
    collection.draft_change_count,
    collection.edit_count,
  ].join();
  if (version !== collectionVersion) {
    allRows.invalidate(collection.image_count);
    const displayedIds = [inspector.subject, ...(grid.source === allRows ? [] : grid.source)]
      .map((row) => row?.id)
      .filter(Boolean)
      .slice(0, MAX_ROWS_PER_REQUEST);
    if (displayedIds.length)
      post("/app/images", displayedIds).then(
        (rows) => updateRows(rows, displayedIds),
        () => {},
      ); // The next change retries.
  }
  const hasReloaded = loadCount !== null && loadCount !== collection.load_count;
  [collectionVersion, loadCount] = [version, collection.load_count];
  if (hasReloaded && !searchBar.isEmpty) return runSearch(false, true);
  if (hasReloaded && grid.index >= 0 && selectedId) relocateSelection();
  if (searchedCount === null) return showAll();
  // Refresh the results once the index is complete, and as it grows unless the user has selected or scrolled.
  const isUntouched = grid.index < 0 && !grid.element.scrollTop && !searchBar.showsDuplicates;
  if (
    collection.indexed_count !== searchedCount &&
    (!tasks.indexing.label || (isUntouched && collection.indexed_count > 1.1 * searchedCount))
  )
    runSearch(false, true);
}

/** Search results and the inspector hold copies of rows. `rows` lacks those of `requestedIds` that were removed. */
function updateRows(rows, requestedIds = []) {
  const rowsById = new Map(rows.map((row) => [row.id, row])),
    inspectedId = inspector.subject?.id;
  if (grid.source !== allRows)
    grid.show(
      grid.source.map((row) => ({ ...row, ...rowsById.get(row.id) })),
      true,
    );
  if (rowsById.has(inspectedId) || requestedIds.includes(inspectedId))
    inspector.show(rowsById.get(inspectedId) ?? null);
}

/** With the inspector closed, shortcuts apply to the selected tile. */
const withSubject = (action) => () => {
  const subject = inspector.subject ?? (grid.index >= 0 && grid.source.at(grid.index));
  if (subject) action(subject);
};
const reviewSubject = withSubject((subject) => subject.id && emit("navigate", ["Review", subject]));

export const libraryView = {
  element,
  update,
  enter(status, file) {
    element.classList.toggle("no-collection", !status.collection);
    if (!status.collection) {
      const hint = "Or paste one. To review, train and search, start the server as: cutline serve DIRECTORY";
      setChildren(
        overlay,
        createNotice(
          "Drop an image here to caption it",
          hint,
          createButton("Choose an image…", pickFile, "o", "primary"),
        ),
      );
    }
    const { parameters } = getRoute();
    if (status.collection && parameters.size && `${parameters}` !== `${searchBar.parameters}`)
      searchBar.restoreQuery(parameters);
    else storeQuery();
    update(status);
    grid.scrollToSelection();
    grid.element.focus();
    if (file) inspector.show(file);
  },
  keys: [
    [["/"], "Search by words", () => searchBar.textInput.select()],
    [["m"], "More of a quality", () => searchBar.moreInput.focus()],
    [["l"], "Less of a quality", () => searchBar.lessInput.focus()],
    [
      ["s"],
      "More like this image",
      withSubject((subject) => server.status.collection && searchBar.searchSimilar(subject)),
    ],
    [["ArrowLeft", "ArrowRight", "ArrowUp", "ArrowDown"], "Move", (key) => grid.moveSelection(key)],
    [["PageUp", "PageDown", "Home", "End"], "Move by a page, or to either end", (key) => grid.moveSelection(key)],
    [["r", "Enter"], "Review this image", reviewSubject],
    [["w"], "Explain the caption", withSubject((subject) => emit("navigate", ["Explain", subject]))],
    [["d"], "Show duplicates", () => server.status.collection && searchBar.clear(true)],
    [["o"], "Caption an image from a file", pickFile],
    [["+", "-"], "Larger, smaller", (key) => grid.zoom(key === "+" ? 1.25 : 0.8)],
    [
      ["Escape"],
      "Close the panel, or end the search",
      () => (inspector.subject ? inspector.show(null) : server.status.collection && searchBar.clear()),
    ],
  ],
};
