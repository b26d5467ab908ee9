// Buffers key presses during a save. If "e" were dropped, the text typed after it would trigger shortcuts.
const EDIT_COMMANDS = { Backspace: "delete", Delete: "forwardDelete", "Ctrl+a": "selectAll" };
const bufferedEvents = [];
let isBuffering = false;

addEventListener(
  "keydown",
  (event) => {
    const hasCommandKey = (event.ctrlKey || event.metaKey) && !event.altKey;
    // Browser shortcuts are not buffered.
    if (!isBuffering || (hasCommandKey && event.key !== "a") || /^F\d/.test(event.key)) return;
    event.preventDefault();
    event.stopImmediatePropagation();
    if (!event.repeat) bufferedEvents.push(event);
  },
  true,
);

/** Run `operation`, which resolves to whether it succeeded. Then replay the keys, or discard them on failure. */
export async function runWithKeyBuffer(operation) {
  isBuffering = true;
  let succeeded = false;
  try {
    succeeded = await operation();
  } finally {
    isBuffering = false;
    if (!succeeded) bufferedEvents.length = 0;
  }
  while (bufferedEvents.length && !isBuffering) replayKey(bufferedEvents.shift());
}

function replayKey(event) {
  const target = document.activeElement;
  const isUnhandled = target.dispatchEvent(new KeyboardEvent("keydown", event));
  if (!isUnhandled || !target.matches("textarea, input")) return;
  // A synthetic event has no default action, so the edit is applied explicitly.
  const name = (event.ctrlKey || event.metaKey) && !event.altKey ? `Ctrl+${event.key}` : event.key;
  if (EDIT_COMMANDS[name]) document.execCommand(EDIT_COMMANDS[name]);
  else if ([...name].length === 1) document.execCommand("insertText", false, name);
}
