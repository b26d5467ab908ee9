// Saves and undoes edits. An edit is shown as saved only after the server has committed it.
import { createButton, formatCount, showToast } from "./dom.js";
import { emit, pollStatus, post } from "./server.js";

const BATCH_SIZE = 100,
  MAX_UNDO_EDITS = 50_000,
  MAX_LISTED_NAMES = 5;
// One list per action: [{id, revision}, ...] for captions, or the one edit that restores a field, with its `name`.
const undoStack = JSON.parse(sessionStorage.getItem("undo")) ?? [];
let isSaving = false;

export const canUndo = () => undoStack.length > 0;

function storeUndoStack() {
  while (undoStack.flat().length > MAX_UNDO_EDITS) undoStack.shift();
  sessionStorage.setItem("undo", JSON.stringify(undoStack));
}

/** Fetch the current rows for the ids of `items`, and pass them to the views. Removed images are omitted. */
async function refreshRows(items) {
  const rows = await post(
    "/app/images",
    items.map(({ id }) => id),
  );
  emit("rows-changed", rows);
  return rows;
}

/** `saveBatch` resolves to true to stop. */
async function saveInBatches(items, saveBatch) {
  if (isSaving) throw new Error("The last change is still being saved.");
  isSaving = true;
  try {
    for (let start = 0; start < items.length; start += BATCH_SIZE)
      if (await saveBatch(items.slice(start, start + BATCH_SIZE))) break;
  } finally {
    isSaving = false;
    storeUndoStack();
    pollStatus();
  }
}

/** Each edit is {id, revision, text}. `onprogress` receives the number saved so far, and returns true to stop. */
export async function saveEdits(edits, verb, onprogress) {
  const revisions = [];
  await saveInBatches(
    edits.map(({ id, revision, text }) => ({ id, revision, text })),
    async (batch) => {
      const rows = await post("/app/edits", batch).catch(async (error) => {
        if (error.status === 409) error.currentRows = await refreshRows(batch);
        throw error;
      });
      if (!revisions.length) undoStack.push(revisions);
      revisions.push(...rows.slice(0, batch.length).map(({ id, revision }) => ({ id, revision })));
      const shouldStop = onprogress?.(revisions.length);
      emit("rows-changed", rows);
      return shouldStop;
    },
  );
  showToast(
    revisions.length === 1 ? `${verb} and saved.` : `${verb} ${formatCount(revisions.length, "caption")}. Saved.`,
    createButton("Undo", undoLastAction, "u"),
  );
}

/** Resolve to the updated row and the field's new revision. */
async function postFieldEdit({ id, name, revision, text }) {
  try {
    const row = await post(`/app/images/${id}/field-edits`, { name, revision, text });
    return [row, row.fields.find((field) => field.name === name).revision];
  } catch (error) {
    if (error.status === 409) await refreshRows([{ id }]);
    throw error;
  } finally {
    pollStatus();
  }
}

/** A `text` of null withdraws the correction of `field`. */
export async function saveFieldEdit(id, field, text) {
  const { name } = field,
    [row, revision] = await postFieldEdit({ id, name, revision: field.revision, text });
  const previousText = field.state === "corrected" ? field.text : null;
  undoStack.push([{ id, name, revision, text: previousText, baseRevision: field.revision }]);
  storeUndoStack();
  emit("rows-changed", [row]);
  showToast(`Saved ${name}.`, createButton("Undo", undoLastAction, "u"));
}

async function undoFieldEdit(edit) {
  const index = undoStack.length - 1,
    removeFromStack = () => undoStack.splice(index, 1);
  isSaving = true;
  try {
    const [row, revision] = await postFieldEdit(edit);
    removeFromStack();
    const earlierEdit = undoStack.flat().findLast(({ id, name }) => id === edit.id && name === edit.name);
    if (earlierEdit?.revision === edit.baseRevision) earlierEdit.revision = revision;
    emit("edit-undone", row);
    emit("rows-changed", [row]);
    showToast("Undone.");
  } catch (error) {
    if ([404, 409].includes(error.status)) removeFromStack();
    showToast(new Error(`Not undone. ${error.message}`));
  }
  isSaving = false;
  storeUndoStack();
}

/** The server skips captions that have changed since. After a failure, the rest of the action stays on the stack. */
export async function undoLastAction() {
  if (isSaving) return;
  if (!canUndo()) return showToast("There is nothing to undo.");
  if (undoStack.at(-1)[0].name) return undoFieldEdit(undoStack.at(-1)[0]);
  const revisions = undoStack.at(-1),
    totalCount = revisions.length,
    restoredIds = new Set(),
    skippedNames = [];
  try {
    await saveInBatches([...revisions], async (batch) => {
      const rows = await post("/app/undo", batch);
      revisions.splice(0, batch.length);
      if (!revisions.length) undoStack.pop();
      for (const { id } of rows) restoredIds.add(id);
      if (totalCount > 1) showToast(`Undoing: ${formatCount(revisions.length, "caption")} to go…`);
      else if (rows.length) emit("edit-undone", rows[0]);
      emit("rows-changed", rows);
      const skippedItems = batch.filter(({ id }) => !restoredIds.has(id)),
        skippedRows = skippedItems.length ? await refreshRows(skippedItems) : [];
      for (const { id } of skippedItems)
        skippedNames.push(skippedRows.find((row) => row.id === id)?.name ?? "a removed image");
    });
  } catch (error) {
    return showToast(error);
  }
  const restoredCount = totalCount - skippedNames.length,
    summary = `Undone for ${formatCount(restoredCount, "caption")}.`;
  if (!skippedNames.length) return showToast(totalCount === 1 ? "Undone." : summary);
  const unlistedCount = skippedNames.length - MAX_LISTED_NAMES,
    names =
      skippedNames.slice(0, MAX_LISTED_NAMES).join(", ") + (unlistedCount > 0 ? ` and ${unlistedCount} more` : "");
  showToast(new Error(`${restoredCount ? summary : ""} Changed since, and not undone: ${names}.`));
}
