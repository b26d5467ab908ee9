// The Rate view: a setup form, blind rating of one caption at a time, and the results.
import {
  announce,
  createButton,
  createErrorNotice,
  createLabel,
  createLoadingNotice,
  createNotice,
  formatCount,
  formatNumber,
  h,
  setChildren,
  showToast,
} from "./dom.js";
import { createImage } from "./images.js";
import { capitalize, createResultsPanel, CRITERIA } from "./ratings.js";
import { getRoute, setRouteParameters } from "./route.js";
import { createSignalFactory, post, server } from "./server.js";

const element = h("section.page", { tabindex: -1 }),
  nextSignal = createSignalFactory(),
  saveError = h("p.warning", { role: "alert" });
// `items` are the rated items, which have `scores`, followed by the next batch. `index` is the displayed item.
let session = null; // {rater, systems, items, index, laterCount}
let form = null,
  isSaving = false;

const getSessionParameters = ({ rater, systems }) => [["rater", rater], ...systems.map((id) => ["system", id])];

const readScores = () => Object.fromEntries([...new FormData(form)].map(([name, value]) => [name, Number(value)]));
const getUnsavedKey = () => JSON.stringify([session.rater, session.items[session.index].token]);
/** The scores entered so far survive a reload. */
const storeUnsavedScores = () =>
  sessionStorage.setItem("unsavedScores", JSON.stringify({ key: getUnsavedKey(), scores: readScores() }));

/** Replace the view's content, and abort any request for the previous content. */
function showScreen(content) {
  form = null;
  setChildren(element, content).focus();
  return nextSignal();
}

function showSetup() {
  const {
    models,
    model,
    collection: { counts },
  } = server.status;
  const systems = [...models, ...(counts.accepted + counts.written ? [{ id: "human", label: "Human captions" }] : [])];
  const raterInput = h("input", {
    type: "text",
    required: true,
    maxlength: 100,
    pattern: ".*\\S.*",
    value: localStorage.getItem("rater") ?? "",
  });
  const checkboxes = systems.map(({ id }) =>
    h("input", { type: "checkbox", value: id, checked: id === model || id === models[0].id }),
  );
  const onsubmit = (event) => {
    event.preventDefault();
    const selectedSystems = checkboxes.filter((checkbox) => checkbox.checked).map((checkbox) => checkbox.value);
    if (!selectedSystems.length) return showToast("Choose whose captions to rate.");
    localStorage.setItem("rater", raterInput.value);
    startSession(raterInput.value, selectedSystems);
  };
  session = null;
  setRouteParameters([]);
  showScreen(
    h(
      "div.column",
      h(
        "form.panel",
        { onsubmit },
        h("h2", "Rate captions blind"),
        h(
          "p",
          "Captions come shuffled and unnamed. Every rater gets the same images, and none that a chosen model was trained on.",
        ),
        createLabel("Your name", raterInput),
        h(
          "fieldset",
          h("legend", "Whose captions"),
          systems.map(({ label }, index) => createLabel(label, checkboxes[index])),
        ),
        h(
          "div.actions",
          h("button.primary", "Start rating"),
          createButton("See the results", showResults, null, "subtle"),
        ),
      ),
    ),
  );
}

function showResults() {
  session = null;
  setRouteParameters({ results: true });
  showScreen(h("div.column", createResultsPanel(createButton("Rate captions", showSetup, null, "primary"))));
}

function startSession(rater, systems) {
  session = { rater, systems, items: [], index: 0 };
  setRouteParameters(getSessionParameters(session));
  loadItems();
}

/** Load the session's items, and show the one with `token` or else the first unrated one. */
async function loadItems(token) {
  const signal = showScreen(h("div.centered", createLoadingNotice("Captioning the next images")));
  session.index = 0; // Disables Previous until the response arrives.
  try {
    const batch = await post("/app/ratings/items", { rater: session.rater, systems: session.systems }, signal),
      items = [...batch.rated_items, ...batch.items],
      index = items.findIndex((item) => item.token === token);
    Object.assign(session, {
      items,
      index: index < 0 ? batch.rated_items.length : index,
      laterCount: batch.later_count,
    });
    session.index < items.length ? showItem() : showCompletion(batch.excluded_image_count);
  } catch (error) {
    if (!signal.aborted) showScreen(h("div.centered", createErrorNotice("No captions to rate", error, showSetup)));
  }
}

function showCompletion(excludedCount) {
  const resultsButton = createButton("See the results", showResults, null, "primary"),
    previousButton = session.index > 0 && createButton("Previous", showPrevious, "p");
  const text = excludedCount
    ? `You have rated ${formatCount(excludedCount, "image")} with another choice of models, so you could tell whose captions are new. Another rater can rate them blind.`
    : "Images that a chosen model was trained on are left out.";
  showScreen(h("div.centered", createNotice("Nothing is left for you to rate", text, resultsButton, previousButton)));
  resultsButton.focus();
}

function showItem() {
  const { items, index, laterCount } = session,
    { token, caption, scores } = items[index],
    unsaved = JSON.parse(sessionStorage.getItem("unsavedScores")),
    unsavedScores = unsaved?.key === getUnsavedKey() ? unsaved.scores : null,
    checkedScores = unsavedScores ?? scores,
    ratedCount = items.filter((item) => item.scores).length,
    remainingCount = formatNumber(items.length - ratedCount + laterCount);
  const renderScore = (name, value) =>
    h(
      "label",
      h("input.visually-hidden", {
        type: "radio",
        name,
        value,
        required: true,
        checked: checkedScores?.[name] === value,
      }),
      h("span", `${value}`),
    );
  const renderScale = ([name, question]) =>
    h(
      "fieldset.scale",
      h("legend", h("b", capitalize(name)), h("span.muted", question)),
      h(
        "div",
        [1, 2, 3, 4, 5].map((value) => renderScore(name, value)),
      ),
    );
  const itemForm = h(
    "form.scoring",
    { onsubmit: (event) => (event.preventDefault(), showNext()), onchange: storeUnsavedScores },
    h("p.caption", { dir: "auto" }, caption),
    Object.entries(CRITERIA).map(renderScale),
    h(
      "p.muted",
      scores && !unsavedScores
        ? "These are your saved scores. You can change them."
        : "1 is worst and 5 is best. Type five digits, then Enter.",
    ),
    setChildren(saveError),
    h(
      "div.actions",
      h("button.primary", "Save and continue"),
      index > 0 && createButton("Previous", showPrevious, "p"),
      createButton("Finish", finishSession, "Escape"),
    ),
    h("p.muted", `${formatCount(ratedCount, "caption")} rated, ${laterCount ? "at most " : ""}${remainingCount} left`),
  );
  const image = createImage(`/app/ratings/items/${token}/jpeg`, "The image whose caption is rated");
  showScreen(h("div.rating", h("div.viewer", image), itemForm));
  form = itemForm;
  moveCriterion(unsavedScores ? Object.keys(CRITERIA).findIndex((name) => !(name in unsavedScores)) : 0);
  announce(caption);
}

/** Save the form if it is complete and has changed. Then call `navigate`, unless saving failed. */
async function saveScores(navigate) {
  if (isSaving) return;
  if (!form?.checkValidity()) return navigate();
  const activeForm = form,
    item = session.items[session.index],
    scores = readScores();
  if (Object.keys(scores).every((name) => scores[name] === item.scores?.[name])) return navigate();
  isSaving = true;
  const error = await post(`/app/ratings/items/${item.token}`, { scores, base_scores: item.scores }).catch(
    (error) => error,
  );
  isSaving = false;
  if (form !== activeForm) return;
  if (!error) {
    item.scores = scores;
    sessionStorage.removeItem("unsavedScores");
    navigate();
  } else if (error.status === 409) {
    sessionStorage.removeItem("unsavedScores");
    await loadItems(item.token);
    setChildren(saveError, `Not saved. ${error.message}`);
  } else {
    setChildren(saveError, `Not saved. ${error.message} `, createButton("Finish without saving", showResults));
  }
}

const showNext = () =>
  form?.reportValidity() && saveScores(() => (++session.index < session.items.length ? showItem() : loadItems()));
const showPrevious = () => session?.index > 0 && saveScores(() => (session.index--, showItem()));
const finishSession = () => session && saveScores(showResults);

/** Show what the URL describes. Without parameters, an unfinished session continues. */
function enter() {
  const { parameters } = getRoute();
  if (parameters.has("results")) return showResults();
  if (session && ["", String(new URLSearchParams(getSessionParameters(session)))].includes(String(parameters))) {
    setRouteParameters(getSessionParameters(session));
    return form ? moveCriterion(0) : element.focus();
  }
  parameters.has("rater") ? startSession(parameters.get("rater"), parameters.getAll("system")) : showSetup();
}

function moveCriterion(offset, score) {
  if (!form) return;
  const scales = [...form.querySelectorAll("fieldset")],
    index = Math.max(
      0,
      scales.findIndex((scale) => scale.matches(":focus-within")),
    );
  if (score) {
    scales[index].elements[score - 1].checked = true;
    storeUnsavedScores();
  }
  const scale = scales[Math.max(0, Math.min(scales.length - 1, index + offset))];
  (scale.querySelector(":checked") ?? scale.elements[0]).focus();
}

export const rateView = {
  element,
  needsTexts: true,
  update() {},
  enter,
  keys: [
    [[..."12345"], "Score, and go to the next criterion", (digit) => moveCriterion(1, Number(digit))],
    [["Backspace"], "Previous criterion", () => moveCriterion(-1)],
    [["Enter"], "Save and continue", showNext],
    [["p"], "Previous caption, to correct its scores", showPrevious],
    [["Escape"], "Finish, and see the results", finishSession],
  ],
};
