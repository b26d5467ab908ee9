// A virtualized image grid: only the visible tiles are in the DOM.
import { h, setChildren } from "./dom.js";
import { createThumbnail, DOUBT_LABELS, formatClipLabel, STATE_LABELS } from "./images.js";

const GAP_PX = 6,
  LABEL_HEIGHT_PX = 40;
const MAX_HEIGHT_PX = 8e6; // Browsers cap an element's height. Beyond this, scrolling is scaled.

const MATCH_LABELS = { weak: "Weak match", none: "No match" };

/** A row source has a `length` and `at(index)`, which returns undefined while the row is being fetched. */
export class VirtualGrid {
  source = [];
  index = -1;
  tileSize = Number(localStorage.getItem("tile")) || 180;
  #tiles = new Map();
  #content = h("div.grid-content", { role: "presentation" });
  #layout = {};

  constructor(onselect) {
    this.onselect = onselect;
    const attributes = { role: "listbox", tabindex: 0, "aria-label": "Images", onscroll: () => this.render() };
    this.element = h("div.grid", attributes, this.#content);
    new ResizeObserver(() => (this.#tiles.has(this.index) ? this.scrollToSelection() : this.render())).observe(
      this.element,
    );
  }

  show(source, keepPosition) {
    this.source = source;
    if (!keepPosition) [this.index, this.element.scrollTop] = [-1, 0];
    this.render();
  }

  zoom(factor) {
    localStorage.setItem("tile", (this.tileSize = Math.max(110, Math.min(360, this.tileSize * factor))));
    this.scrollToSelection();
  }

  moveSelection(key) {
    const { columnCount, height } = this.#layout,
      pageSize = columnCount * Math.max(1, Math.floor(this.element.clientHeight / height));
    const offsets = {
      ArrowLeft: -1,
      ArrowRight: 1,
      ArrowUp: -columnCount,
      ArrowDown: columnCount,
      PageUp: -pageSize,
      PageDown: pageSize,
    };
    this.element.focus();
    this.select(key === "End" ? Infinity : key === "Home" || this.index < 0 ? 0 : this.index + offsets[key]);
  }

  select(index) {
    if (!this.source.length) return;
    this.index = Math.max(0, Math.min(this.source.length - 1, index));
    this.onselect(); // Called first, because the inspector that it opens makes the grid narrower.
    this.scrollToSelection();
  }

  scrollToSelection() {
    this.render();
    if (this.index < 0) return;
    const { columnCount, height, scale } = this.#layout,
      { clientHeight, scrollTop } = this.element;
    const top = Math.floor(this.index / columnCount) * height;
    this.element.scrollTop = Math.min(top, Math.max(scrollTop * scale, top + height + GAP_PX - clientHeight)) / scale;
    this.render();
  }

  render() {
    const { clientWidth, clientHeight } = this.element,
      { length } = this.source;
    if (!clientWidth) return;
    const columnCount = Math.max(2, Math.round(clientWidth / this.tileSize)),
      width = (clientWidth - GAP_PX) / columnCount;
    const height = Math.round(0.78 * width) + LABEL_HEIGHT_PX,
      totalHeight = Math.ceil(length / columnCount) * height + GAP_PX;
    const scale = totalHeight > MAX_HEIGHT_PX ? (totalHeight - clientHeight) / (MAX_HEIGHT_PX - clientHeight) : 1;
    const previousLayout = this.#layout,
      scrolledTileCount =
        ((this.element.scrollTop * previousLayout.scale) / previousLayout.height) * previousLayout.columnCount;
    this.#layout = { columnCount, height, scale };
    this.#content.style.height = `${Math.min(totalHeight, MAX_HEIGHT_PX)}px`;
    // Keep the same images in view when the layout changes.
    if (scrolledTileCount && (columnCount !== previousLayout.columnCount || height !== previousLayout.height))
      this.element.scrollTop = ((scrolledTileCount / columnCount) * height) / scale;
    const { scrollTop } = this.element,
      top = scrollTop * scale;
    const startIndex = Math.max(0, Math.floor(top / height) - 1) * columnCount;
    const endIndex = Math.min(length, (Math.ceil((top + clientHeight) / height) + 1) * columnCount);
    for (const [index, tile] of this.#tiles) {
      if (index >= startIndex && index < endIndex) continue;
      tile.remove();
      this.#tiles.delete(index);
    }
    for (let index = startIndex; index < endIndex; index++) {
      const tile = this.#renderTile(index),
        y = Math.floor(index / columnCount) * height - top + scrollTop;
      Object.assign(tile.style, { width: `${width - GAP_PX}px`, height: `${height - GAP_PX}px` });
      Object.assign(tile.style, { left: `${GAP_PX + (index % columnCount) * width}px`, top: `${GAP_PX + y}px` });
      Object.assign(tile, { ariaSelected: index === this.index, ariaSetSize: length });
    }
    this.element.setAttribute("aria-activedescendant", this.#tiles.get(this.index)?.id ?? "");
  }

  #renderTile(index) {
    if (!this.#tiles.has(index)) {
      const attributes = {
        id: `tile-${index}`,
        role: "option",
        "aria-posinset": index + 1,
        onclick: () => this.select(index),
      };
      this.#tiles.set(index, this.#content.appendChild(h("div.tile", attributes)));
    }
    const tile = this.#tiles.get(index),
      row = this.source.at(index);
    if (tile.row !== row) {
      const isSameImage = row && ["id", "fingerprint", "timestamp"].every((key) => tile.row?.[key] === row[key]);
      const thumbnail = isSameImage ? tile.firstChild : row && h("div.thumbnail", createThumbnail(row));
      const matchLabel = MATCH_LABELS[row?.match],
        clipLabel = row && formatClipLabel(row),
        groupLabel = row?.group && `Group ${row.group}`,
        textMatch = row?.matches?.map(({ field, text }) => `${field}: ${text}`).join("; "),
        details = groupLabel ? `${row.version} · ${row.name}` : textMatch,
        doubtLabel = row?.doubt && `Doubtful: ${DOUBT_LABELS[row.doubt]}`;
      setChildren(
        tile,
        thumbnail,
        details
          ? h("p.tile-details", { dir: "auto", title: details }, details)
          : row && h(`p.${row.state}`, { dir: "auto", title: doubtLabel }, row.text || row.name),
        (groupLabel || clipLabel || matchLabel || doubtLabel) &&
          h(
            "div.tile-tags",
            [groupLabel, clipLabel, matchLabel].map((label) => label && h("span", label)),
            doubtLabel && h("span.doubt", "Doubtful"),
          ),
      );
      tile.classList.toggle("odd-group", row?.group % 2 === 1);
      tile.classList.toggle("unmatched", row?.match === "none");
      const labels = row
        ? [row.name, groupLabel, clipLabel, matchLabel, details, STATE_LABELS[row.state], doubtLabel, row.text]
        : ["Loading"];
      Object.assign(tile, { row, ariaLabel: labels.filter(Boolean).join(". ") });
    }
    return tile;
  }
}
