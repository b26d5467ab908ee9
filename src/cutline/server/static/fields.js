// The fields other than the caption: keywords, visible text and attributes.
import { createButton, formatPercent, h, setChildren, showToast } from "./dom.js";
import { saveFieldEdit } from "./edits.js";
import { emit, get, on, post, server } from "./server.js";

const STATE_LABELS = { corrected: "corrected", written: "from the table" };
const CAPTION_KEYS = ["image", "caption", "confidence", "doubt", "doubtful_phrase", "alternatives"];

/** A read-only list of a row's `fields`. */
export const createFieldList = (fields) =>
  fields?.some(({ text }) => text) &&
  h(
    "dl.field-list",
    fields.filter(({ text }) => text).map(({ name, text }) => h("div", h("dt", name), h("dd", { dir: "auto" }, text))),
  );

/** Convert a response of /api/caption to the `fields` of a row. Confidences and boxes are omitted. */
export const getUploadFields = (result) =>
  Object.entries(result)
    .filter(([name, value]) => !CAPTION_KEYS.includes(name) && [value].flat().every((item) => typeof item === "string"))
    .map(([name, value]) => ({ name, text: [value].flat().join("; ") }));

// The known values, as suggestions for the filter and for each attribute.
const filterSuggestions = h("datalist", { id: "field-filters" }),
  suggestions = h("div", filterSuggestions);
const getSuggestionsId = (name) => `field-values-${encodeURIComponent(name)}`;
document.body.append(suggestions);
let suggestionsChangeCount;

/** Called when an input gets the focus, because the server reads every row for it. */
export async function refreshSuggestions() {
  const changeCount = server.status.collection.field_change_count;
  if (changeCount == null || changeCount === suggestionsChangeCount) return;
  const fields = Object.entries(await get("/app/fields/values").catch(() => ({}))),
    createOptions = (values) => values.map((value) => h("option", { value }));
  suggestionsChangeCount = changeCount;
  setChildren(
    suggestions,
    setChildren(
      filterSuggestions,
      fields.map(([name, values]) => createOptions(values.map((value) => `${name}:${value}`))),
    ),
    fields.map(([name, values]) => h("datalist", { id: getSuggestionsId(name) }, createOptions(values))),
  );
}

/** One field of one image. Enter, or leaving the input after a change, saves it. */
class FieldInput {
  #status = h("span.field-status");
  #isSaving = false;

  constructor(id, field, onLeave) {
    Object.assign(this, { id, field, onLeave });
    const attributes = {
      dir: "auto",
      "aria-label": field.name,
      placeholder: field.kind === "list" ? "None; separate with semicolons" : "None",
      onfocus: refreshSuggestions,
      onblur: () => this.#isChanged && this.#save(this.input.value),
      onkeydown: (event) => this.#handleKeydown(event),
    };
    this.input =
      field.kind === "choice"
        ? h("input", { ...attributes, type: "text", list: getSuggestionsId(field.name) })
        : h("textarea", { ...attributes, rows: 1 });
    this.input.value = field.text;
    this.element = h("div", h("span.field-name", { "aria-hidden": true }, field.name), this.input, this.#status);
  }

  get #isChanged() {
    return this.input.value !== this.#shownText;
  }

  /** An `input` element drops line breaks. */
  get #shownText() {
    return this.field.text.replace(/\r\n?|\n/g, this.field.kind === "choice" ? "" : "\n");
  }

  /** A text that is being typed keeps the revision that it is based on, so that saving it detects a conflict. */
  show(field) {
    if (this.#isChanged && !this.#isSaving) return;
    this.field = field;
    if (this.#isChanged) this.input.value = field.text;
    const { name, text, kind, state, confidence } = field;
    setChildren(
      this.#status,
      h("span.muted", STATE_LABELS[state] ?? (confidence == null ? "draft" : `draft, ${formatPercent(confidence)}`)),
      state === "corrected" && createButton("Reset", () => this.#save(null), null, "subtle"),
      kind === "choice" && createButton("Filter", () => emit("filter", `${name}:${text}`), null, "subtle"),
    );
  }

  async #save(text) {
    if (this.#isSaving) return;
    this.#isSaving = this.input.readOnly = true;
    // The message repeats the text, because a conflict replaces it in the input.
    await saveFieldEdit(this.id, this.field, text).catch((error) =>
      showToast(new Error(`Not saved${text ? `: “${text}”` : ""}. ${error.message}`)),
    );
    this.#isSaving = this.input.readOnly = false;
  }

  #handleKeydown(event) {
    if (event.isComposing || !(event.key === "Escape" || (event.key === "Enter" && !event.shiftKey))) return;
    event.preventDefault();
    if (event.key === "Escape") this.input.value = this.field.text;
    else if (this.#isChanged || this.field.state === "draft") this.#save(this.input.value);
    this.onLeave();
  }
}

export class FieldEditor {
  element = h("div.field-editor", { role: "group", "aria-label": "Fields" });
  #inputs = new Map();
  #row = null;
  #isRequesting = false;

  constructor(onLeave) {
    this.onLeave = onLeave;
    on("status", () => this.#row?.fields === null && this.#requestFields());
  }

  show(row) {
    const getKey = (row) => JSON.stringify([row?.id, row?.fields?.map(({ name }) => name)]),
      fields = row?.fields ?? [];
    if (getKey(row) !== getKey(this.#row)) {
      this.#inputs = new Map(fields.map((field) => [field.name, new FieldInput(row.id, field, this.onLeave)]));
      setChildren(
        this.element,
        [...this.#inputs.values()].map((input) => input.element),
      );
    }
    this.#row = row;
    for (const field of fields) this.#inputs.get(field.name).show(field);
  }

  focus() {
    this.element.querySelector("input, textarea")?.select();
  }

  /** Request the fields of an image that the background task has not reached. The error banner reports a failure. */
  async #requestFields() {
    const { collection, tasks } = server.status;
    if (this.#isRequesting || collection.field_change_count == null || tasks.annotating.error) return;
    this.#isRequesting = true;
    const row = await post(`/app/images/${this.#row.id}/fields`).catch(() => null);
    this.#isRequesting = false;
    // The caption may have been saved meanwhile, so only the fields are taken.
    if (row && row.id === this.#row?.id) emit("rows-changed", [{ ...this.#row, fields: row.fields }]);
  }
}
