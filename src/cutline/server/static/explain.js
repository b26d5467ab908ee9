// The Explain view: a form around the viewer that `cutline explain` embeds in its HTML output.
import { createButton, createErrorNotice, createLoadingNotice, createNotice, h, setChildren } from "./dom.js";
import { createFilePicker } from "./images.js";
import { getRoute, setRouteParameters } from "./route.js";
import { createSignalFactory, post } from "./server.js";

const nextSignal = createSignalFactory(),
  pickFile = createFilePicker(setSubject),
  output = h("div.explanation");
const textInput = h("input", {
  type: "text",
  dir: "auto",
  "aria-label": "Text to explain",
  placeholder: "A text to explain. Leave it empty for the model’s own caption",
});
const modelSelect = h("select", { "aria-label": "Model", onchange: requestExplanation }),
  submitButton = h("button.primary", { disabled: true }, "Explain");
const onsubmit = (event) => (event.preventDefault(), requestExplanation());
const element = h(
  "section.explain",
  { tabindex: -1 },
  h("form.toolbar", { onsubmit }, textInput, modelSelect, submitButton, createButton("Image…", pickFile, "o")),
  output,
);
let subject = null,
  modelListVersion;

function setSubject(image) {
  subject = image;
  textInput.value = image instanceof Blob ? "" : image.text;
  submitButton.disabled = false;
  requestExplanation();
}

function buildParameters() {
  const parameters = new URLSearchParams({ model: modelSelect.value });
  if (textInput.value.trim()) parameters.set("text", textInput.value);
  if (subject.id) parameters.set("picture", subject.id);
  return parameters;
}

/** An uploaded file has no id, so its explanation cannot be restored from the URL. */
const storeRoute = () => element.isConnected && setRouteParameters(subject.id ? buildParameters() : {});

async function restoreRoute(parameters) {
  const signal = nextSignal(),
    id = parameters.get("picture");
  // If the image has been removed, the request for the explanation reports it.
  const [row] = await post("/app/images", [id], signal).catch(() => []);
  if (signal.aborted) return;
  for (const option of modelSelect.options) if (option.value === parameters.get("model")) option.selected = true;
  setSubject({ id, ...row, text: parameters.get("text") ?? "" });
}

async function requestExplanation() {
  if (!subject) return;
  const signal = nextSignal();
  storeRoute();
  setChildren(output, createLoadingNotice("Computing the explanation"));
  try {
    const explanation = await post(
      `/api/explain?viewer=true&${buildParameters()}`,
      subject.id ? null : subject,
      signal,
    );
    const model = modelSelect.selectedOptions[0].text;
    await cutlineExplanation(output, { ...explanation, image: subject.name, model }, explanation.picture);
    if (explanation.truncated)
      output.querySelector(".cx-text").after(h("p.muted", "The text exceeds this model’s limit. The rest is omitted."));
    if (document.activeElement === element) output.querySelector('[tabindex="0"]')?.focus();
  } catch (error) {
    if (!signal.aborted) setChildren(output, createErrorNotice("No explanation", error, requestExplanation));
  }
}

function update({ models, model: currentModel, collection, has_adaribert: hasAdaribert }) {
  const options = [
      ...models,
      ...(collection ? [{ id: "matcher", label: "Search model" }] : []),
      ...(hasAdaribert ? [{ id: "adaribert", label: "ADARIBERT" }] : []),
    ],
    version = `${currentModel} ${options.length}`;
  if (version !== modelListVersion)
    setChildren(
      modelSelect,
      options.map(({ id, label }) => h("option", { value: id, selected: id === currentModel }, label)),
    );
  modelListVersion = version;
}

export const explainView = {
  element,
  update,
  enter(status, image) {
    update(status);
    element.focus();
    if (image) return setSubject(image);
    const { parameters } = getRoute();
    if (parameters.has("picture") && !(subject && `${parameters}` === `${buildParameters()}`))
      return restoreRoute(parameters);
    if (subject) return storeRoute();
    const hint = `${status.collection ? "Press w on an image in Library or Review, or drop" : "Drop"} an image here.`;
    setChildren(
      output,
      createNotice("See where each word came from", hint, createButton("Choose an image…", pickFile, null, "primary")),
    );
  },
  keys: [
    [["/"], "Change the text", () => textInput.select()],
    [["o"], "Explain an image from a file", pickFile],
    [["Escape"], "Back", () => history.back()],
  ],
};
