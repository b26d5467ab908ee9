// Controls for the preset and the prompt: a dialog for the drafts, and a form for one uploaded image.
import { createButton, createLabel, h, setChildren, showDialog } from "./dom.js";
import { on, pollStatus, post, server } from "./server.js";

const DESCRIPTIONS = {
  "alt-text": "one specific sentence",
  product: "the item for sale",
  detailed: "a paragraph",
  brief: "short and fast, unchecked",
};

/** Caption `file` with {preset, prompt}, which default to those of the drafts. A trained model takes neither. */
export function requestCaption(file, signal, { preset, prompt } = server.status) {
  const parameters = Object.entries({ preset, prompt }).filter(([, value]) => value && !server.status.is_model_trained);
  return post(`/app/caption?${new URLSearchParams([["name", file.name], ...parameters])}`, file, signal);
}

/** Return a form that starts with {preset, prompt} and passes the submitted pair to `onSubmit`. */
export function createPresetForm({ preset, prompt }, onSubmit, ...footer) {
  const createOption = ({ id, label }) =>
    h("option", { value: id ?? "", selected: id === preset }, [label, DESCRIPTIONS[label]].filter(Boolean).join(": "));
  const select = h("select", server.status.presets.map(createOption)),
    input = h("input", { type: "text", dir: "auto", maxlength: 2000, value: prompt, placeholder: "The preset’s own" });
  const onsubmit = (event) => {
    event.preventDefault();
    onSubmit({ preset: select.value || null, prompt: input.value.trim() || null });
  };
  return h("form.preset-form", { onsubmit }, createLabel("Preset", select), createLabel("Prompt", input), footer);
}

export function showPresetDialog() {
  if (!server.status) return;
  const { model, models, is_model_trained: isModelTrained } = server.status;
  if (isModelTrained) {
    const { label } = models.find(({ id }) => id === model);
    const advice = models.length > 1 ? " Select another model in the Train view." : "";
    showDialog("Preset and prompt", h("p", `${label} was trained on your captions, so it takes neither.${advice}`));
    return;
  }
  const warning = h("p.warning", { role: "alert" });
  async function saveSelection(selection) {
    try {
      await post("/app/preset", selection);
      await pollStatus();
      dialog.close();
    } catch (error) {
      setChildren(warning, error.message);
    }
  }
  const form = createPresetForm(
    server.status,
    saveSelection,
    h("p.muted", "A prompt replaces the preset’s prompts and checks. It may contain fields such as {Title}."),
    h("p.muted", "A change replaces the drafts, never a human caption or an unsaved edit."),
    warning,
    h("div.actions", h("span.spacer"), h("button.primary", "Apply")),
  );
  const dialog = showDialog("Preset and prompt", form);
  form.querySelector("select").focus();
}

const selectionText = h("span.preset-name");
export const presetButton = createButton(h("span", "Preset", selectionText), showPresetDialog, null, "subtle");
on("status", ({ preset, prompt, presets, is_model_trained: isModelTrained }) => {
  const name = prompt ? "own prompt" : presets.find(({ id }) => id === preset)?.label;
  selectionText.textContent = isModelTrained ? "" : `: ${name}`;
});
