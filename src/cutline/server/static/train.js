// The Train view: training progress, and each round's comparison with the base model.
import { formatTaskStatus } from "./activity.js";
import {
  announce,
  createButton,
  createErrorNotice,
  createLabel,
  createTable,
  formatCount,
  formatNumber,
  h,
  setChildren,
  showToast,
} from "./dom.js";
import { get, pollStatus, post, server } from "./server.js";

const postAction = (path, body) => post(path, body).then(pollStatus, showToast);
const startButton = createButton("Train", startTraining, "t", "primary"),
  cancelButton = createButton("Cancel", () => postAction("/app/training/cancel"));
const dataSummary = h("p"),
  progressBar = h("progress", { "aria-label": "Training" }),
  progressText = h("span.muted"),
  errorText = h("p.warning");
const log = h("pre.log", { tabindex: 0, "aria-label": "Training log" }),
  roundList = h("div.stack"),
  directoryText = h("p.muted");
const details = h("details", h("summary.muted", "Log"), log);
const modelSelect = h("select", { onchange: () => postAction("/app/model", { id: modelSelect.value }) });
const element = h(
  "section.page",
  { tabindex: -1 },
  h(
    "div.column",
    h(
      "div.panel",
      h("h2", "Train a model on your captions"),
      dataSummary,
      h("div.actions", startButton, cancelButton, progressText),
      progressBar,
      errorText,
      details,
      directoryText,
    ),
    h(
      "div.panel.inline",
      createLabel("Drafts are written by", modelSelect),
      h("p.muted", "Another model replaces the drafts, never a human caption."),
    ),
    roundList,
  ),
);
let minCaptions = 0,
  listedVersion,
  wasRunning = false;

function startTraining() {
  if (!startButton.disabled) postAction("/app/training").then(() => element.focus());
}

function renderComparison({ pictures: imageCount, scores, examples }, baselineLabel) {
  const systemLabels = {
    general: `Before: ${baselineLabel}`,
    trained: "After",
    neighbour: "Copying the nearest image’s caption",
  };
  const rows = Object.keys(systemLabels)
    .filter((name) => scores[name])
    .map((name) => [systemLabels[name], scores[name].bleu_4.toFixed(1), scores[name].cider.toFixed(1)]);
  const isTrainedBest = Object.entries(scores).every(
    ([name, systemScores]) => name === "trained" || systemScores.cider < scores.trained.cider,
  );
  const getExampleLines = (example) =>
    [
      ["Yours", example.reference],
      ["Before", example.general],
      ["After", example.trained],
    ].filter(([, text]) => text != null);
  return [
    createTable(
      "Scores before and after",
      [`On ${formatCount(imageCount, "image")} held out from training`, "BLEU-4", "CIDEr"],
      rows,
    ),
    !isTrainedBest &&
      h(
        "p.warning",
        "On these images, the trained model scored no higher than a baseline that needs no training. More captions may help.",
      ),
    imageCount < 20 && h("p.muted", "So few images give only a rough idea. Higher is better."),
    examples.map((example) =>
      h(
        "dl.example",
        getExampleLines(example).map(([label, text]) => h("div", h("dt", label), h("dd", { dir: "auto" }, text))),
      ),
    ),
  ];
}

function renderRound(round) {
  return h(
    "section.panel",
    h(
      "h2",
      round.label,
      round.recipe &&
        h("span.muted", ` trained on ${formatCount(round.train_pictures, "image")}, with the recipe ${round.recipe}`),
    ),
    round.comparison
      ? renderComparison(round.comparison, round.baseline_label)
      : h("p.muted", "No comparison was made: it needs two held-out images or more."),
    h("p.muted", "On the command line: ", h("code", `--model "${round.directory}"`)),
  );
}

async function loadRounds() {
  try {
    const response = await get("/app/training");
    ({ min_captions: minCaptions } = response);
    setChildren(directoryText, "Models are saved in ", h("code", response.directory));
    setChildren(roundList, response.rounds.map(renderRound));
    update(server.status);
  } catch (error) {
    setChildren(roundList, createErrorNotice("The trained models cannot be listed", error, loadRounds));
  }
}

function update({ collection: { counts }, tasks: { training }, models, model: currentModel }) {
  const captionCount = counts.accepted + counts.written,
    isRunning = Boolean(training.label),
    roundsVersion = [...models.map(({ id }) => id), training.run_id, training.model_label].join();
  // The ids alone are not enough, because a new round may reuse the id of a deleted one.
  if (roundsVersion !== listedVersion) {
    listedVersion = roundsVersion;
    setChildren(
      modelSelect,
      models.map(({ id, label }) => h("option", { value: id }, label)),
    );
    loadRounds();
  }
  modelSelect.value = currentModel;
  setChildren(
    dataSummary,
    `It trains on ${formatCount(counts.accepted, "accepted caption")}`,
    counts.written > 0 && ` and ${formatCount(counts.written, "image")} that came with a text`,
    captionCount < minCaptions
      ? `. Accept ${formatNumber(minCaptions - captionCount)} more to begin; a hundred teach it much more.`
      : `, and then drafts the other ${formatNumber(counts.draft + counts.waiting)}. Unreviewed drafts are never used for training.`,
  );
  startButton.disabled = isRunning || captionCount < minCaptions;
  cancelButton.hidden = progressBar.hidden = !isRunning;
  if (training.total) Object.assign(progressBar, { max: training.total, value: training.done });
  else progressBar.removeAttribute("value");
  setChildren(
    progressText,
    isRunning ? formatTaskStatus(training) : training.notes.at(-1) === "Cancelled." && "Cancelled.",
  );
  if (errorText.textContent !== (training.error ?? "")) setChildren(errorText, training.error);
  if (log.textContent !== training.notes.join("\n"))
    setChildren(log, training.notes.join("\n")).scrollTop = log.scrollHeight;
  details.hidden = !training.notes.length;
  if (isRunning !== wasRunning) {
    details.open = isRunning || Boolean(training.error);
    announce(isRunning ? "Training has begun." : "Training has ended.");
  }
  wasRunning = isRunning;
}

export const trainView = {
  element,
  needsTexts: true,
  update,
  enter(status) {
    update(status);
    element.focus();
  },
  keys: [[["t"], "Train", startTraining]],
};
