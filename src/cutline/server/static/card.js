// The image under review, with controls to accept or edit its caption or to pick an alternative.
import { announce, createButton, debounce, h, setChildren, showToast } from "./dom.js";
import { saveEdits } from "./edits.js";
import { FieldEditor } from "./fields.js";
import { showHistoryDialog } from "./history.js";
import {
  createConfidenceMeter,
  createDoubtfulPhrase,
  createDoubtLabel,
  createLargeImage,
  createStateBadge,
} from "./images.js";
import { createSignalFactory, emit, post } from "./server.js";
import { runWithKeyBuffer } from "./typeahead.js";
import { createUnsavedBadge, getUnsavedEdit, hasConflict, setUnsavedEdit } from "./unsaved.js";

export class ReviewCard {
  row = null;
  #nextSignal = createSignalFactory();
  #isSaving = false;
  #shownEdit = null;
  #image = h("div.card-image");
  #title = h("p.row-title", { dir: "auto" });
  #details = h("p.details");
  #phrase = h("div");
  #warning = h("p.warning", { role: "alert" });
  #actions = h("div.actions");
  #alternatives = h("ol.alternatives", { "aria-label": "Alternatives" });
  #otherTexts = h("ul.others", { "aria-label": "Other captions" });
  #scheduleDraft = debounce(() => this.#requestDraft(), 400);

  constructor(onAdvance, onLeaveEditor) {
    Object.assign(this, { onAdvance, onLeaveEditor });
    this.fields = new FieldEditor(onLeaveEditor);
    const attributes = { rows: 2, dir: "auto", "aria-label": "Caption", placeholder: "Write a caption" };
    this.editor = h("textarea", {
      ...attributes,
      oninput: () => this.#handleInput(),
      onkeydown: (event) => this.#handleKeydown(event),
    });
    this.element = h(
      "article.card",
      this.#image,
      h(
        "div.card-editor",
        this.#title,
        this.#details,
        this.editor,
        this.#phrase,
        this.#warning,
        this.#actions,
        this.fields.element,
        this.#alternatives,
        this.#otherTexts,
      ),
    );
    // The second click of a double click would act on the next image, which the user has not seen.
    this.element.addEventListener("click", (event) => event.detail > 1 && event.stopPropagation(), true);
  }

  show(row) {
    if (row?.id !== this.row?.id) {
      this.#nextSignal();
      setChildren(this.#image, row && createLargeImage(row));
    }
    const edit = row && getUnsavedEdit(row),
      hasChanged = row !== this.row || edit !== this.#shownEdit;
    [this.row, this.#shownEdit] = [row, edit];
    this.fields.show(row);
    if (!row || !hasChanged) return;
    if (!row.has_draft && !row.error) this.#scheduleDraft();
    const text = edit?.text ?? row.text;
    if (this.editor.value !== text) this.editor.value = text;
    setChildren(this.#title, row.title);
    setChildren(this.#phrase, createDoubtfulPhrase(row)).hidden = !row.doubtful_phrase;
    setChildren(
      this.#details,
      createUnsavedBadge(row) ?? [createStateBadge(row), createConfidenceMeter(row), createDoubtLabel(row)],
      row.error && h("span.doubt", row.error),
      h("span.spacer"),
      h("bdi.name", row.name),
    );
    setChildren(
      this.#otherTexts,
      row.other_texts.map((text) => h("li", { dir: "auto" }, text)),
    );
    if (hasConflict(row)) this.#renderConflict(edit);
    else this.#renderActions();
  }

  get isEditing() {
    return this.element.matches(":has(input:focus, textarea:focus)");
  }

  focusEditor() {
    this.editor.focus();
    this.editor.setSelectionRange(this.editor.value.length, this.editor.value.length);
  }

  explain = () => emit("navigate", ["Explain", { ...this.row, text: this.editor.value }]);
  accept = (text = this.editor.value) => hasConflict(this.row) || this.#save(text, "Accepted");
  withdraw = () => this.row.state === "accepted" && !hasConflict(this.row) && this.#save(null, "Withdrawn");
  showHistory = () => {
    const { row } = this;
    if (!hasConflict(row)) showHistoryDialog(row, (text) => this.#save(text, "Restored", row, false));
  };

  /** The edit is based on the revision of `row`, so the caller must have ruled out a conflict. */
  #save(text, verb, row = this.row, shouldAdvance = text !== null) {
    if (!this.#isSaving) runWithKeyBuffer(() => this.#submitEdit(row, text, verb, shouldAdvance));
  }

  async #submitEdit(row, text, verb, shouldAdvance) {
    this.#isSaving = this.editor.readOnly = true;
    try {
      await saveEdits([{ ...row, text }], verb, () => setUnsavedEdit(row, null));
      if (this.row?.id !== row.id) return false;
      this.onLeaveEditor();
      if (shouldAdvance) this.onAdvance();
      return true;
    } catch (error) {
      if (error.status === 409) setUnsavedEdit(error.currentRows[0] ?? row, { revision: row.revision, text });
      if (error.status !== 409 || this.row?.id !== row.id) showToast(new Error(`Not saved. ${error.message}`));
      return false;
    } finally {
      this.#isSaving = this.editor.readOnly = false;
    }
  }

  #handleInput() {
    const { row } = this,
      { revision } = getUnsavedEdit(row) ?? row;
    setUnsavedEdit(row, this.editor.value === row.text ? null : { revision, text: this.editor.value });
  }

  discardEdit() {
    setUnsavedEdit(this.row, null);
    this.onLeaveEditor();
  }

  #handleKeydown(event) {
    if (event.isComposing) return;
    if (event.key === "Enter" && !event.shiftKey) {
      event.preventDefault();
      if (!event.repeat) this.accept();
    } else if (event.key === "Escape") {
      event.preventDefault();
      this.discardEdit();
    }
  }

  #renderActions() {
    const { row } = this;
    setChildren(this.#warning);
    setChildren(
      this.#actions,
      createButton("Accept", () => this.accept(), "Enter", "primary"),
      createButton("Edit", () => this.focusEditor(), "e"),
      createButton("Skip", this.onAdvance, "j"),
      row.state === "accepted" && createButton("Withdraw", () => this.withdraw(), "Backspace"),
      h("span.spacer"),
      row.revision > 0 && createButton("History", this.showHistory, "h", "subtle"),
      createButton("Explain", () => this.explain(), "w", "subtle"),
    );
    setChildren(
      this.#alternatives,
      row.alternatives
        .slice(0, 9)
        .map((text, index) =>
          h(
            "li",
            h("button", { type: "button", onclick: () => this.accept(text) }, h("kbd", `${index + 1}`), h("bdi", text)),
          ),
        ),
    );
  }

  /** Overwriting has no shortcut, so that a repeated key press cannot do it. */
  #renderConflict({ text }) {
    const message = "Not saved: this caption was changed elsewhere, and now reads ";
    if (this.#warning.textContent !== message + this.row.text)
      setChildren(this.#warning, message, h("q", this.row.text));
    setChildren(
      this.#actions,
      createButton("Keep that caption", () => this.discardEdit(), "Escape", "primary"),
      text === null
        ? createButton("Withdraw it", () => this.#save(null, "Withdrawn"))
        : createButton("Overwrite it", () => this.#save(text, "Accepted")),
    );
    setChildren(this.#alternatives);
  }

  /** Request the model's captions on demand, for an image with a human caption or no draft yet. */
  async #requestDraft() {
    const { row } = this;
    if (!row || row.has_draft || row.error) return;
    // The error banner reports a failure.
    const draftedRow = await post(`/app/images/${row.id}/draft`, null, this.#nextSignal()).catch(() => null);
    if (!draftedRow || draftedRow.id !== this.row?.id || draftedRow.revision !== this.row.revision) return;
    emit("rows-changed", [{ ...draftedRow, fields: this.row.fields ?? draftedRow.fields }]);
    if (!row.text) announce(draftedRow.text);
  }
}
