// The rating criteria and the results table.
import {
  createButton,
  createErrorNotice,
  createLoadingNotice,
  createTable,
  formatCount,
  h,
  saveBlob,
  setChildren,
  showToast,
} from "./dom.js";
import { get } from "./server.js";

export const CRITERIA = {
  grammaticality: "Is it correct language?",
  adequacy: "Does it say what is in the image?",
  readability: "Is it easy to read?",
  logic: "Does it make sense?",
  humanness: "Could a person have written it?",
};
export const capitalize = (name) => name[0].toUpperCase() + name.slice(1);

const renderMean = ({ mean, interval }) => [
  h("b", mean.toFixed(2)),
  interval && h("small", interval.map((bound) => bound.toFixed(2)).join(" to ")),
];

const downloadRatings = () =>
  get("/app/ratings/ratings.csv").then(
    (blob) => saveBlob(blob, "ratings.csv"),
    (error) => showToast(error.message),
  );

function renderSummary({ comparisons, rater_count: raterCount, agreement, shared_caption_count: sharedCount }) {
  if (!raterCount) return h("p.muted", "Nobody has rated a caption of this collection yet.");
  const names = Object.keys(CRITERIA),
    headers = names.map(capitalize);
  const renderComparison = ({ image_count: imageCount, means }) =>
    createTable(
      "Mean ratings",
      [`On ${formatCount(imageCount, "image")}`, ...headers],
      Object.entries(means).map(([model, criteria]) => [model, ...names.map((name) => renderMean(criteria[name]))]),
    );
  return [
    comparisons.map(renderComparison),
    sharedCount > 0 &&
      createTable(
        "Agreement between raters",
        [`On ${formatCount(sharedCount, "caption")}`, ...headers],
        [["Agreement between raters", ...names.map((name) => agreement[name]?.toFixed(2) ?? "–")]],
      ),
    h(
      "p.muted",
      comparisons.length
        ? `Means with 95% intervals, from ${formatCount(raterCount, "rater")}. `
        : "The ratings are saved, but no image is fully rated yet. ",
      "An image counts in a table once a rater has scored all of that table’s captions for it. ",
      sharedCount
        ? "Agreement is Krippendorff’s alpha on the captions that several people rated: 1 is full, 0 is chance."
        : "Agreement appears once two people have rated the same captions.",
    ),
  ];
}

export function createResultsPanel(...actions) {
  const content = h("div.stack", createLoadingNotice("Loading"));
  const loadResults = () =>
    get("/app/ratings/results")
      .then(renderSummary, (error) => createErrorNotice("No results", error, loadResults))
      .then((parts) => setChildren(content, parts));
  const downloadButton = createButton("Download every rating as CSV", downloadRatings);
  loadResults();
  return h("section.panel.results", h("h2", "Results"), content, h("div.actions", actions, downloadButton));
}
