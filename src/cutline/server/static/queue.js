// The review queue. Rows up to the current one never move; later rows follow the server's order.
import { h, setChildren } from "./dom.js";
import { createConfidenceMeter, createStateBadge, createThumbnail } from "./images.js";
import { createSignalFactory, on, post } from "./server.js";
import { createUnsavedBadge, getUnsavedEdit } from "./unsaved.js";

const PAGE_SIZE = 60;

export class ReviewQueue {
  rows = [];
  index = 0;
  markedIds = new Set();
  filters = { state: "draft", filter_text: "" };
  isExhausted = true;
  isFetching = false;
  error = null;
  #items = new Map();
  #nextSignal = createSignalFactory();

  constructor(onchange) {
    this.onchange = onchange;
    const onscroll = ({ target }) =>
      target.scrollHeight - target.scrollTop < 2 * target.clientHeight && this.#fetchMore();
    const attributes = {
      role: "listbox",
      tabindex: 0,
      "aria-label": "Captions",
      "aria-multiselectable": true,
      onscroll,
    };
    this.element = h("div.queue", attributes);
    on("unsaved-changed", () => this.#render());
  }

  get current() {
    return this.rows[this.index];
  }

  /** Clear and refetch the queue, optionally starting with `firstRow`. */
  reload(firstRow) {
    [this.rows, this.index, this.markedIds, this.isExhausted] = [firstRow ? [firstRow] : [], 0, new Set(), false];
    this.#fetchRows(() => this.rows.length);
    this.#render();
  }

  /** Fetch new drafts without moving rows that are in use. Returns false if the caller must retry later. */
  refresh() {
    if (this.isFetching) return false;
    const isScrolledAway = this.element.scrollTop > (this.#items.get(this.current?.id)?.offsetTop ?? Infinity);
    const isInUse = () => this.markedIds.size > 0 || isScrolledAway || this.element.matches(":hover");
    if (isInUse() && !this.isExhausted) return false;
    this.#fetchRows(() => (isInUse() ? this.rows.length : Math.min(this.index + 1, this.rows.length)));
    return true;
  }

  updateRows(rows) {
    const rowsById = new Map(rows.map((row) => [row.id, row]));
    this.rows = this.rows.map((row) =>
      rowsById.has(row.id) ? { ...rowsById.get(row.id), is_random: row.is_random } : row,
    );
    this.#render();
  }

  /** `index` may equal `rows.length`, which represents the end of the queue. */
  select(index) {
    this.index = Math.max(0, Math.min(this.rows.length, index));
    this.#render();
    this.#items.get(this.current?.id)?.scrollIntoView({ block: "nearest" });
    if (this.rows.length - this.index < 10) this.#fetchMore();
  }

  mark(from, to = from, isMarked = !this.markedIds.has(this.rows[to]?.id)) {
    for (const { id } of this.rows.slice(Math.min(from, to), Math.max(from, to) + 1))
      this.markedIds[isMarked ? "add" : "delete"](id);
    this.#render();
  }

  #fetchMore() {
    if (!this.isExhausted && !this.isFetching) this.#fetchRows(() => this.rows.length);
  }

  async #fetchRows(getKeepCount) {
    const signal = this.#nextSignal(),
      seenIds = this.rows.slice(0, getKeepCount()).map((row) => row.id);
    [this.error, this.isFetching] = [null, true];
    try {
      const fetchedRows = await post("/app/queue", { ...this.filters, seen_ids: seenIds, count: PAGE_SIZE }, signal);
      const keptRows = this.rows.slice(0, Math.max(seenIds.length, getKeepCount())),
        keptIds = new Set(keptRows.map((row) => row.id));
      this.rows = [...keptRows, ...fetchedRows.filter((row) => !keptIds.has(row.id))];
      [this.isExhausted, this.isFetching] = [fetchedRows.length < PAGE_SIZE, false];
      this.#render();
    } catch (error) {
      if (signal.aborted) return;
      [this.error, this.isFetching] = [error, false];
      this.#render();
    }
  }

  #render() {
    const items = this.rows.map((row, index) => {
      const item = this.#renderItem(row);
      item.classList.toggle("current", index === this.index);
      item.ariaSelected = this.markedIds.has(row.id);
      return item;
    });
    this.#items = new Map(items.map((item) => [item.row.id, item]));
    const firstChangedIndex = items.findIndex((item, index) => this.element.children[index] !== item);
    while (this.element.children.length > (firstChangedIndex < 0 ? items.length : firstChangedIndex))
      this.element.lastChild.remove();
    if (firstChangedIndex >= 0) this.element.append(...items.slice(firstChangedIndex));
    this.element.setAttribute("aria-activedescendant", this.current ? `row-${this.current.id}` : "");
    this.onchange();
  }

  #renderItem(row) {
    const onclick = (event) => {
      const index = this.rows.findIndex((other) => other.id === row.id);
      if (event.shiftKey) this.mark(this.index, index, true);
      else if (event.ctrlKey || event.metaKey || event.target.closest(".checkbox")) this.mark(index);
      this.select(index);
    };
    const item =
      this.#items.get(row.id) ??
      h(
        "div.row",
        { id: `row-${row.id}`, role: "option", onclick },
        h("span.checkbox"),
        h("div.thumbnail", createThumbnail(row)),
        h("div"),
      );
    const edit = getUnsavedEdit(row);
    if (item.row !== row || item.edit !== edit) {
      setChildren(
        item.lastChild,
        h("p.text", { dir: "auto" }, edit?.text ?? (row.text || row.error)),
        h(
          "p.details",
          createUnsavedBadge(row) ?? (row.state === "draft" ? createConfidenceMeter(row) : createStateBadge(row)),
          row.is_random && h("span.tag", "random"),
          h("bdi.name", row.name),
        ),
      );
    }
    return Object.assign(item, { row, edit });
  }
}
