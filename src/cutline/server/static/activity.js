// The status bar, error banner and completion message for the server's background tasks.
import { createButton, formatCount, formatNumber, h, setChildren, showDialog, showToast } from "./dom.js";
import { emit, on, pollStatus, post, rescanCollection, server } from "./server.js";

const ERROR_TITLES = {
  reading: "The collection cannot be read",
  drafting: "Captioning is not available",
  annotating: "Keywords, text and attributes are not available",
  indexing: "Search is not available",
};
const errorBanner = document.getElementById("error-banner"),
  progressText = h("span.task-progress");
const pauseButton = createButton(
  "Pause",
  () => post("/app/pause", { paused: !server.status.paused }).then(pollStatus, showToast),
  null,
  "subtle",
);
const notesButton = createButton("Notes", showNotes, null, "subtle");
export const statusBar = h("div.status-bar", progressText, pauseButton, notesButton);
pauseButton.hidden = notesButton.hidden = true;

export const formatTaskStatus = ({ label, done, total }) =>
  total ? `${label} ${formatNumber(done)} of ${formatNumber(total)}` : `${label}…`;

function showNotes() {
  const items = server.status.tasks.reading.notes.map((text) => h("li", text));
  showDialog("Notes on the collection", h("ul.notes", items));
}

let announcedRunId; // Undefined until the first status, whose outcome is not news.

/** Each of `errors` is [text, ...buttons]. */
function showErrors(errors) {
  const rows = errors.map(([text, ...buttons]) => h("p", h("span", text), buttons));
  if (errorBanner.textContent !== rows.map((row) => row.textContent).join("")) setChildren(errorBanner, rows);
}

function showTaskErrors({ tasks }) {
  const errors = Object.entries(ERROR_TITLES)
    .filter(([name]) => tasks[name]?.error)
    .map(([name, title]) => [`${title}. ${tasks[name].error}`, createButton("Try again", rescanCollection)]);
  const { error, run_id: runId } = tasks.training ?? {};
  const dismiss = () => {
    sessionStorage.setItem("dismissedTrainingRun", runId);
    showTaskErrors(server.status);
  };
  if (error && sessionStorage.getItem("dismissedTrainingRun") !== runId)
    errors.push([`Training failed, so the drafts have not changed. ${error}`, createButton("Dismiss", dismiss)]);
  showErrors(errors);
}

function announceTrainedModel({ tasks: { training } }) {
  if (training?.model_label && training.run_id !== announcedRunId && announcedRunId !== undefined)
    showToast(
      `Training has finished. ${training.model_label} is drafting the rest.`,
      createButton("Review", () => emit("navigate", ["Review"])),
    );
  announcedRunId = training?.model_label ? training.run_id : null;
}

on("status", ({ tasks, paused }) => {
  const { training, reading, ...otherTasks } = tasks;
  const pausableTasks = Object.values(otherTasks).filter((task) => task.label);
  const runningTasks = training?.label ? [training] : [reading, ...pausableTasks].filter((task) => task?.label);
  const isPaused = paused && !training?.label;
  if (!runningTasks.length || isPaused) setChildren(progressText, isPaused && "Paused");
  else if (progressText.firstElementChild)
    progressText.lastChild.textContent = runningTasks.map(formatTaskStatus).join(" · ");
  else setChildren(progressText, h("span.spinner"), h("span", runningTasks.map(formatTaskStatus).join(" · ")));
  progressText.title = runningTasks
    .map((task) => task.notes.at(-1) ?? "")
    .join("\n")
    .trim();
  pauseButton.hidden = !paused && (Boolean(training?.label) || !pausableTasks.some((task) => task.total));
  setChildren(pauseButton, paused ? "Resume" : "Pause");
  notesButton.hidden = !reading?.notes.length;
  setChildren(notesButton, formatCount(reading?.notes.length ?? 0, "note"));
});
on("status", showTaskErrors);
on("status", announceTrainedModel);
on("disconnected", (error) =>
  showErrors([[`${error.message} Saved edits are not lost.`, createButton("Try again", pollStatus)]]),
);
