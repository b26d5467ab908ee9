// The dialog that lists a caption's earlier texts, which the server stores.
import { createButton, h, showDialog, showToast } from "./dom.js";
import { get } from "./server.js";

const KIND_LABELS = { original: "Original text", accepted: "Saved", withdrawn: "Withdrawn" };
const timeFormat = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });

/** `onRestore` receives the text that the user selects. */
export async function showHistoryDialog(row, onRestore) {
  const items = await get(`/app/images/${row.id}/history`).catch(showToast);
  if (!items) return;
  if (!items.length) return showToast("This caption has no earlier text.");
  const renderItem = ({ kind, text, time }) =>
    h(
      "li",
      h(
        "div",
        h("p", { dir: "auto" }, text),
        h("p.details", KIND_LABELS[kind], time && ` ${timeFormat.format(1000 * time)}`),
      ),
      text === row.text && row.state !== "draft"
        ? h("span.badge", "Current")
        : text && createButton("Restore", () => (dialog.close(), onRestore(text))),
    );
  const dialog = showDialog("History", h("ol.text-list", items.map(renderItem)));
}
