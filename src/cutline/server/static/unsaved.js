// Edits that the server does not have: typed captions, and changes that it rejected because of a conflict.
import { createButton, formatCount, h, setChildren, showDialog } from "./dom.js";
import { saveEdits } from "./edits.js";
import { emit, on } from "./server.js";

// Maps an image id to {row, revision, text}. `revision` is the edit's base, and a null `text` is a withdrawal.
const unsavedEdits = new Map();

export const getUnsavedCount = () => unsavedEdits.size;
export const getUnsavedEdit = (row) => unsavedEdits.get(row.id);
export const hasConflict = (row) => (getUnsavedEdit(row) ?? row).revision !== row.revision;
export const createUnsavedBadge = (row) =>
  getUnsavedEdit(row) && h("span.badge.unsaved", hasConflict(row) ? "Conflict" : "Not saved yet");

/** `edit` is {revision, text}, or null to discard the row's edit. */
export function setUnsavedEdit(row, edit) {
  if (edit) unsavedEdits.set(row.id, { row, ...edit });
  else unsavedEdits.delete(row.id);
  emit("unsaved-changed");
}

/** Wrap an action that uses the server's captions, so that unsaved edits are saved or discarded first. */
export const withoutUnsavedEdits = (action) => () => (unsavedEdits.size ? showUnsavedDialog(action) : action());

export function showUnsavedDialog(onResolved) {
  const edits = [...unsavedEdits.values()],
    warning = h("p.warning", { role: "alert" });
  const discardEdits = () => edits.forEach(({ row }) => setUnsavedEdit(row, null));
  const finish = () => dialog.open && (dialog.close(), onResolved?.());
  const showEdit = ({ id }) => (dialog.close(), emit("navigate", ["Review", unsavedEdits.get(id).row]));

  async function onsubmit(event) {
    event.preventDefault();
    try {
      await saveEdits(
        edits.map(({ row, revision, text }) => ({ id: row.id, revision, text })),
        "Accepted",
        (savedCount) => edits.slice(0, savedCount).forEach(({ row }) => unsavedEdits.delete(row.id)),
      );
      finish();
    } catch (error) {
      setChildren(warning, `Not saved. ${error.message}`);
    }
  }

  const renderEdit = ({ row, text }) =>
    h(
      "li",
      h("div", h("p", { dir: "auto" }, text), h("p.details", createUnsavedBadge(row), h("bdi.name", row.name))),
      createButton("Show", () => showEdit(row)),
    );
  const actions = h(
    "div.actions",
    h("span.spacer"),
    createButton("Discard", () => (discardEdits(), finish())),
    h("button.primary", { autofocus: true }, onResolved ? "Save and continue" : "Save"),
  );
  const dialog = showDialog(
    `${formatCount(edits.length, "caption")} not saved`,
    h("form", { onsubmit }, h("ul.text-list", edits.map(renderEdit)), warning, actions),
  );
}

on("rows-changed", (rows) => {
  for (const row of rows) if (unsavedEdits.has(row.id)) getUnsavedEdit(row).row = row;
});
addEventListener("beforeunload", (event) => unsavedEdits.size && event.preventDefault());
