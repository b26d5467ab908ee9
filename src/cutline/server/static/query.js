// The search bar: query text, a query image, and More and Less modifiers.
import { debounce, h, setChildren } from "./dom.js";
import { post } from "./server.js";

const MODIFIER_LABELS = { more: "More", not: "Less" };

export class SearchBar {
  queryImage = null;
  modifiers = [];
  /** Whether the results are the groups of duplicates. A query ends this. */
  showsDuplicates = false;
  chips = h("ul.chips", { "aria-label": "Parts of the search" });

  /** `onchange` receives whether the user submitted the query, in which case the focus moves to the results. */
  constructor(onchange) {
    this.onchange = onchange;
    const oninput = debounce(() => this.#lastText !== this.textInput.value && this.#notifyChange(), 350);
    this.textInput = this.#createInput("search", "Search by words", () => this.#notifyChange(true), {
      oninput,
      placeholder: "Search by words",
    });
    this.moreInput = this.#createModifierInput("more");
    this.lessInput = this.#createModifierInput("not");
    this.element = h("div.query", { role: "search" }, this.textInput, this.moreInput, this.lessInput);
  }

  #lastText = "";

  get isEmpty() {
    return !this.textInput.value.trim() && !this.queryImage && !this.showsDuplicates;
  }

  /** The query's parameters, for requests and for the page's URL. They omit a query image that is a file. */
  get parameters() {
    const parameters = new URLSearchParams(this.modifiers.map(({ parameter, word }) => [parameter, word]));
    if (this.textInput.value.trim()) parameters.set("q", this.textInput.value);
    if (this.queryImage?.id) parameters.set("like", this.queryImage.id);
    if (this.showsDuplicates) parameters.set("duplicates", "");
    return parameters;
  }

  async restoreQuery(parameters) {
    this.textInput.value = parameters.get("q") ?? "";
    this.modifiers = [...parameters]
      .filter(([parameter]) => Object.hasOwn(MODIFIER_LABELS, parameter))
      .map(([parameter, word]) => ({ parameter, word }));
    this.showsDuplicates = parameters.has("duplicates");
    const id = parameters.get("like"),
      [row] = id ? await post("/app/images", [id]).catch(() => []) : [];
    this.queryImage = id && (row ?? { id, name: "image" });
    this.#notifyChange();
  }

  /** `image` is a row or a file. */
  searchSimilar(image) {
    this.queryImage = image;
    this.#notifyChange(true);
  }

  clear(showsDuplicates = false) {
    [this.textInput.value, this.queryImage, this.modifiers, this.showsDuplicates] = ["", null, [], showsDuplicates];
    this.#notifyChange(true);
  }

  #createInput(type, label, onEnter, attributes) {
    const onkeydown = (event) => {
      if (event.key === "Enter" && !event.isComposing) onEnter(event.target);
      else if (event.key === "Escape" && !event.target.value) this.#notifyChange(true);
    };
    return h("input", { type, "aria-label": label, autocomplete: "off", onkeydown, ...attributes });
  }

  #createModifierInput(parameter) {
    const label = MODIFIER_LABELS[parameter];
    const addModifier = (input) => {
      const word = input.value.trim();
      if (word) this.modifiers = [...this.modifiers.filter((other) => other.word !== word), { parameter, word }];
      input.value = "";
      this.#notifyChange(!word);
    };
    return this.#createInput("text", `${label} of a quality`, addModifier, { placeholder: `${label}…` });
  }

  #notifyChange(isSubmitted) {
    const createChip = (label, text, remove) => {
      const onclick = () => (remove(), this.#notifyChange(true));
      return h(
        "li",
        h(
          "button.chip",
          { type: "button", "aria-label": `Remove: ${label} ${text}`, onclick },
          h("b", label),
          h("bdi", text),
          "×",
        ),
      );
    };
    const createRemover = (modifier) => () => (this.modifiers = this.modifiers.filter((other) => other !== modifier));
    if (this.textInput.value.trim() || this.queryImage || this.modifiers.length) this.showsDuplicates = false;
    setChildren(
      this.chips,
      this.showsDuplicates && createChip("Only", "duplicates", () => (this.showsDuplicates = false)),
      this.queryImage && createChip("Like", this.queryImage.name, () => (this.queryImage = null)),
      this.modifiers.map((modifier) =>
        createChip(MODIFIER_LABELS[modifier.parameter], modifier.word, createRemover(modifier)),
      ),
    );
    this.#lastText = this.textInput.value;
    this.onchange(isSubmitted);
  }
}
