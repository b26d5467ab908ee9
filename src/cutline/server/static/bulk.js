// Bulk edit dialogs. Each previews its edits, and one undo reverts them all.
import { createLabel, debounce, formatCount, formatNumber, formatPercent, h, setChildren, showDialog } from "./dom.js";
import { saveEdits } from "./edits.js";
import { createThumbnail } from "./images.js";
import { createSignalFactory, post } from "./server.js";

const MAX_PREVIEW_ROWS = 50;

/** `fetchProposals(signal)` returns the edits for the current values of `controls`. */
function showBulkEditDialog(title, controls, verb, pastVerb, fetchProposals, renderEdit) {
  const summary = h("p.muted", { role: "status" }),
    list = h("ul.preview", { tabindex: 0, "aria-label": "Preview" });
  const applyButton = h("button.primary", { disabled: true }, verb),
    nextSignal = createSignalFactory(),
    schedulePreview = debounce(updatePreview, 200);
  let edits = [];

  async function updatePreview() {
    const signal = nextSignal();
    try {
      const proposals = await fetchProposals(signal);
      ({ edits } = proposals);
      const limitNote = proposals.total > edits.length ? ` ${formatNumber(edits.length)} are done at a time.` : "";
      setChildren(summary, proposals.total == null ? "" : `${formatCount(proposals.total, "caption")}.${limitNote}`);
      setChildren(
        list,
        edits
          .slice(0, MAX_PREVIEW_ROWS)
          .map((edit) =>
            h("li", h("div.thumbnail", createThumbnail(edit)), h("div", { dir: "auto" }, renderEdit(edit))),
          ),
      );
      setChildren(applyButton, edits.length ? `${verb} ${formatNumber(edits.length)}` : verb).disabled = !edits.length;
    } catch (error) {
      if (!signal.aborted) setChildren(summary, h("span.warning", error.message));
    }
  }

  async function onsubmit(event) {
    event.preventDefault();
    let savedCount = 0;
    fields.disabled = applyButton.disabled = true;
    try {
      await saveEdits(edits, pastVerb, (count) => {
        setChildren(
          summary,
          `Saved ${formatNumber((savedCount = count))} of ${formatNumber(edits.length)}. Closing this stops there.`,
        );
        return !modal.open;
      });
      modal.close();
    } catch (error) {
      fields.disabled = false;
      await updatePreview();
      summary.prepend(h("span.warning", `${error.message} ${formatCount(savedCount, "caption")} saved before that. `));
    }
  }

  const oninput = () => (nextSignal(), (applyButton.disabled = true), schedulePreview());
  const fields = h("fieldset", controls);
  const modal = showDialog(
    title,
    h("form", { onsubmit, oninput }, fields, list, h("div.actions", summary, h("span.spacer"), applyButton)),
  );
  fields.querySelector("input").focus();
  updatePreview();
}

export function showBulkAcceptDialog() {
  const thresholdLabel = h("output", formatPercent(0.7));
  const thresholdInput = h("input", {
    type: "range",
    min: 0,
    max: 100,
    value: 70,
    oninput: () => setChildren(thresholdLabel, formatPercent(thresholdInput.value / 100)),
  });
  const controls = [
    h("label.field", h("span", "Accept every draft with a confidence of at least ", thresholdLabel), thresholdInput),
    h("p.muted", "They will count as your own captions, in training too. The least confident of them are shown."),
  ];
  const fetchProposals = (signal) =>
    post("/app/proposals/confident", { min_confidence: thresholdInput.value / 100 }, signal);
  showBulkEditDialog("Accept many", controls, "Accept", "Accepted", fetchProposals, (edit) => edit.text);
}

export function showReplaceDialog() {
  const [findInput, replacementInput] = [0, 1].map(() => h("input", { type: "text", autocomplete: "off" }));
  const [matchCase, wholeWords, drafts] = [false, true, false].map((checked) =>
    h("input", { type: "checkbox", checked }),
  );
  const controls = [
    h("div.pair", createLabel("Find", findInput), createLabel("Replace with", replacementInput)),
    h(
      "div.actions",
      createLabel("Match case", matchCase),
      createLabel("Whole words", wholeWords),
      createLabel("In drafts too, which accepts them", drafts),
    ),
  ];
  const fetchProposals = (signal) => {
    const request = {
      find: findInput.value,
      replacement: replacementInput.value,
      match_case: matchCase.checked,
      whole_words: wholeWords.checked,
      drafts: drafts.checked,
    };
    return findInput.value ? post("/app/proposals/replace", request, signal) : { edits: [] };
  };
  showBulkEditDialog("Find and replace", controls, "Replace", "Changed", fetchProposals, (edit) => [
    h("del", edit.before),
    h("ins", edit.text),
  ]);
}
