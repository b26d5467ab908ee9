// The dialog that captions several dropped or selected files.
import { createButton, formatCount, formatNumber, h, setChildren, showDialog, showToast } from "./dom.js";
import { createFieldList, getUploadFields } from "./fields.js";
import { createConfidenceMeter, createDoubtfulPhrase, createDoubtLabel, createImage } from "./images.js";
import { requestCaption } from "./preset.js";
import { post, readDataUrl } from "./server.js";

/** The clipboard is available only on localhost and over HTTPS. */
export const createCopyButton = (text) =>
  navigator.clipboard &&
  createButton("Copy", () => navigator.clipboard.writeText(text).then(() => showToast("Copied."), showToast));

/** Resolve to whether `file` was captioned. */
async function captionFile(file, item, signal) {
  const [thumbnail, resultElement] = item.children,
    name = h("bdi.name", file.name);
  try {
    setChildren(thumbnail, createImage(await readDataUrl(await post("/app/preview", file, signal))));
    const result = await requestCaption(file, signal);
    setChildren(
      resultElement,
      h("p.caption", { dir: "auto" }, result.caption),
      h("p.details", createConfidenceMeter(result), createDoubtLabel(result), name),
      createDoubtfulPhrase(result),
      createFieldList(getUploadFields(result)),
    );
    setChildren(item, thumbnail, resultElement, createCopyButton(result.caption));
    return true;
  } catch (error) {
    setChildren(resultElement, h("p.warning", error.message), h("p.details", name));
    return false;
  }
}

/** Files are sent one at a time, to stay within the server's limits. Closing the dialog cancels the rest. */
export async function showUploadDialog(files) {
  const summary = h("p.muted", { role: "status" }),
    controller = new AbortController();
  const items = files.map(({ name }) =>
    h("li", h("div.thumbnail"), h("div.result", h("p.details", h("bdi.name", name)))),
  );
  const dialog = showDialog("Captions", h("ul.text-list.uploads", { tabindex: 0 }, items), summary);
  dialog.addEventListener("close", () => controller.abort());
  let captionedCount = 0;
  for (const [index, file] of files.entries()) {
    if (!dialog.open) return;
    setChildren(summary, `Captioning ${formatNumber(index + 1)} of ${formatNumber(files.length)}…`);
    if (await captionFile(file, items[index], controller.signal)) captionedCount++;
  }
  setChildren(summary, `Captioned ${formatNumber(captionedCount)} of ${formatCount(files.length, "file")}.`);
}
