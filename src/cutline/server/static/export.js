// The export dialog.
import {
  createLabel,
  createLoadingNotice,
  formatCount,
  formatNumber,
  h,
  saveBlob,
  setChildren,
  showDialog,
  showToast,
} from "./dom.js";
import { get, on, pollStatus, post, server } from "./server.js";

const DOWNLOAD_FORMATS = {
  table: ["A copy of the table", "with its empty cells filled"],
  csv: ["CSV", "for a spreadsheet"],
  jsonl: ["JSON Lines", "a row for each image"],
  json: ["COCO results", "for scoring"],
};
const IN_PLACE_FORMATS = {
  xmp: ["XMP sidecars", "for photo managers"],
  txt: ["Text files", "one beside each image"],
  embed: ["Inside the images", "changes the files; needs ExifTool"],
};

// The draft count can change while the dialog is open.
const draftsText = h("span");
on("status", ({ collection }) => {
  if (!collection) return;
  const fieldDrafts = collection.field_change_count == null ? "" : ", and the fields of all images";
  draftsText.textContent = `Include the ${formatCount(collection.counts.draft, "draft")} that nobody has reviewed${fieldDrafts}`;
});

const downloadFile = ({ name, base64 }) =>
  saveBlob(new Blob([Uint8Array.from(atob(base64), (character) => character.charCodeAt(0))]), name);

function renderReport({ written, annotated, unchanged, kept, failed, problems, file }) {
  return [
    h(
      "p",
      `Wrote ${formatCount(written, "caption")}${file ? ` to ${file.name}` : ""}.`,
      annotated > 0 && ` Included the fields of ${formatCount(annotated, "image")}.`,
      unchanged > 0 && ` ${formatNumber(unchanged)} already up to date.`,
      kept > 0 && ` Left ${formatCount(kept, "human caption")} unchanged.`,
      failed > 0 && h("span.warning", ` ${formatNumber(failed)} failed.`),
    ),
    failed > 0 &&
      h(
        "ul.notes",
        problems.map((text) => h("li", text)),
      ),
  ];
}

/** The table's columns are fetched after the dialog opens, because a large table is slow to read. */
export async function showExportDialog() {
  const content = h("div", createLoadingNotice("Loading"));
  showDialog("Export", content);
  const fillColumns = server.status.collection.is_table ? await get("/app/export/columns").catch(showToast) : null;
  setChildren(content, createExportForm(fillColumns ?? { columns: [] }))
    .querySelector(":checked")
    .focus();
}

function createExportForm({ columns, default_column: defaultColumn }) {
  const defaultFormat = columns.length ? "table" : "csv";
  const renderOption = ([value, [title, hint]]) =>
    createLabel(
      h("span", title, h("span.muted", ` ${hint}`)),
      h("input", { type: "radio", name: "format", value, checked: value === defaultFormat }),
    );
  const renderGroup = (title, formats) =>
    h(
      "fieldset",
      h("legend", title),
      Object.entries(formats)
        .filter(([value]) => columns.length || value !== "table")
        .map(renderOption),
    );
  const columnSelect = h(
    "select",
    { required: true },
    !defaultColumn && h("option", { value: "" }, "Choose a column"),
    columns.map((column) => h("option", { value: column, selected: column === defaultColumn }, column)),
  );
  const columnField = createLabel("Column to fill", columnSelect);
  const draftsCheckbox = h("input", { type: "checkbox" }),
    report = h("div", { role: "status" }),
    submitButton = h("button.primary", "Download");

  function onchange() {
    columnField.hidden = columnSelect.disabled = form.elements.format.value !== "table";
    setChildren(submitButton, form.elements.format.value in IN_PLACE_FORMATS ? "Write into the directory" : "Download");
  }

  async function onsubmit(event) {
    event.preventDefault();
    if (submitButton.ariaDisabled === "true") return;
    submitButton.ariaDisabled = true;
    setChildren(report, h("p", "Writing…"));
    try {
      const result = await post("/app/export", {
        format: form.elements.format.value,
        column: columnSelect.value,
        drafts: draftsCheckbox.checked,
      });
      if (result.file) downloadFile(result.file);
      setChildren(report, renderReport(result));
    } catch (error) {
      setChildren(report, h("p.warning", error.message));
    }
    submitButton.ariaDisabled = false;
    pollStatus();
  }

  const form = h(
    "form",
    { onsubmit, onchange },
    renderGroup("Download", DOWNLOAD_FORMATS),
    columnField,
    renderGroup("Write into the directory", IN_PLACE_FORMATS),
    createLabel(draftsText, draftsCheckbox),
    h("p.muted", "A human caption is replaced only by your own correction of it."),
    report,
    h("div.actions", h("span.spacer"), submitButton),
  );
  onchange();
  return form;
}
