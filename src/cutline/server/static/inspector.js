// The panel next to the grid, which shows the selected or uploaded image and its caption.
import { createButton, createErrorNotice, createLoadingNotice, h, setChildren } from "./dom.js";
import { createFieldList, getUploadFields } from "./fields.js";
import {
  createConfidenceMeter,
  createDoubtfulPhrase,
  createDoubtLabel,
  createImage,
  createLargeImage,
  createStateBadge,
} from "./images.js";
import { createPresetForm, requestCaption } from "./preset.js";
import { createSignalFactory, emit, post, readDataUrl, server } from "./server.js";
import { createCopyButton } from "./uploads.js";

export class Inspector {
  element = h("aside.inspector", { "aria-label": "Selected image", hidden: true });
  /** A row, a file, or null. */
  subject = null;
  #nextSignal = createSignalFactory();
  #timestamp;

  constructor(onSearchSimilar, onClose) {
    Object.assign(this, { onSearchSimilar, onClose });
  }

  show(subject) {
    const [previous, signal] = [this.subject, this.#nextSignal()];
    const hadFocus = this.element.contains(document.activeElement);
    this.subject = subject;
    this.element.hidden = !subject;
    if (subject instanceof Blob) return this.#showFile(subject, signal);
    if (!subject) return (hadFocus && this.onClose(), setChildren(this.element));
    const isSameImage = previous?.id === subject.id && previous.fingerprint === subject.fingerprint;
    // A refreshed row has no timestamp, and must not restart the player.
    if (!isSameImage || (subject.timestamp ?? this.#timestamp) !== this.#timestamp) {
      this.#timestamp = subject.timestamp;
      this.#renderLayout(
        createLargeImage(subject),
        createButton("Review", () => emit("navigate", ["Review", this.subject]), "r"),
      );
    }
    setChildren(
      this.element.querySelector(".result"),
      h("p.caption", { dir: "auto" }, subject.text || subject.error),
      h("p.details", createStateBadge(subject), createConfidenceMeter(subject), createDoubtLabel(subject)),
      createDoubtfulPhrase(subject),
      createFieldList(subject.fields),
    );
  }

  #renderLayout(viewer, action) {
    setChildren(
      this.element,
      viewer,
      h(
        "div.head",
        h("bdi.name", this.subject.name),
        createButton("Close", () => this.show(null), null, "subtle"),
      ),
      h("div.result"),
      h(
        "div.actions",
        action,
        server.status.collection && createButton("More like this", () => this.onSearchSimilar(this.subject), "s"),
        createButton("Explain", () => emit("navigate", ["Explain", this.subject]), "w"),
      ),
    );
  }

  #showFile(file, signal) {
    const viewer = h("div.viewer"),
      copySlot = h("span");
    const captionFile = (selection) => this.#captionFile(file, selection, viewer, copySlot, this.#nextSignal());
    this.#renderLayout(viewer, copySlot);
    if (!server.status.is_model_trained)
      this.element.append(
        createPresetForm(server.status, captionFile, h("div.actions", h("button", "Caption again"))),
      );
    this.#captionFile(file, server.status, viewer, copySlot, signal);
  }

  /** `selection` is {preset, prompt}. */
  async #captionFile(file, selection, viewer, copySlot, signal) {
    const resultElement = setChildren(this.element.querySelector(".result"), createLoadingNotice("Captioning"));
    resultElement.ariaLive = "polite";
    setChildren(copySlot);
    try {
      if (!viewer.firstChild)
        setChildren(viewer, createImage(await readDataUrl(await post("/app/preview", file, signal)), file.name));
      const result = await requestCaption(file, signal, selection);
      setChildren(
        resultElement,
        h("p.caption", { dir: "auto" }, result.caption),
        h("p.details", createConfidenceMeter(result), createDoubtLabel(result)),
        createDoubtfulPhrase(result),
        createFieldList(getUploadFields(result)),
        result.alternatives.length > 0 &&
          h(
            "ul.others",
            { "aria-label": "Alternatives" },
            result.alternatives.map((text) => h("li", text)),
          ),
      );
      setChildren(copySlot, createCopyButton(result.caption));
    } catch (error) {
      const retry = () => this.#captionFile(file, selection, viewer, copySlot, this.#nextSignal());
      if (!signal.aborted)
        setChildren(resultElement, createErrorNotice("No caption", error, error.status !== 400 && retry));
    }
  }
}
