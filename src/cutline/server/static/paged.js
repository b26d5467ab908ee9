// A row source for the grid that fetches the collection lazily, one page at a time.
import { debounce } from "./dom.js";
import { get } from "./server.js";

const PAGE_SIZE = 200,
  MAX_CACHED_PAGES = 20;

export class PagedRows {
  length = 0;
  #pages = new Map();
  #freshPages = new Set();
  #pendingPages = new Set();
  #scheduleFetch = debounce(() => this.#fetchPendingPages(), 40); // Skips the pages that a scrollbar drag passes.

  constructor(onload) {
    this.onload = onload;
  }

  at(index) {
    const page = Math.floor(index / PAGE_SIZE);
    if (!this.#freshPages.has(page) && !this.#pendingPages.has(page)) {
      this.#pendingPages = new Set([...this.#pendingPages, page].slice(-3));
      this.#scheduleFetch();
    }
    return this.#pages.get(page)?.[index % PAGE_SIZE];
  }

  /** Mark all pages as stale. Cached rows are still shown until they are fetched again. */
  invalidate(length) {
    this.length = length;
    this.#freshPages.clear();
  }

  #fetchPendingPages() {
    for (const page of this.#pendingPages) {
      this.#freshPages.add(page);
      get(`/app/images?start=${page * PAGE_SIZE}&count=${PAGE_SIZE}`).then(
        (rows) => {
          this.#pages.delete(page);
          this.#pages.set(page, rows);
          for (const evictedPage of [...this.#pages.keys()].slice(0, -MAX_CACHED_PAGES)) {
            this.#pages.delete(evictedPage);
            this.#freshPages.delete(evictedPage);
          }
          this.onload();
        },
        () => this.#freshPages.delete(page),
      );
    }
    this.#pendingPages.clear();
  }
}
