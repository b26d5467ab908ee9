// The HTTP client, the page's event bus, and status polling.

/** Move the token from the URL's fragment to localStorage, which unlike a cookie is private to this port. */
function storeToken() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (!token) return;
  localStorage.setItem("token", token);
  history.replaceState(null, "", location.pathname);
}
storeToken();
addEventListener("hashchange", storeToken);

const MAX_URL_LENGTH = 640_000; // The server closes the connection at 650 KiB, which includes the headers.

async function sendRequest(path, options) {
  if (path.length > MAX_URL_LENGTH) throw new Error("The text is too long. Shorten it.");
  const headers = { ...options.headers, Authorization: `Bearer ${localStorage.getItem("token")}` };
  let response;
  try {
    response = await fetch(path, { ...options, headers });
  } catch (error) {
    throw error.name === "AbortError"
      ? error
      : new Error("The server is not responding. Is cutline serve still running?");
  }
  if (response.ok) return response.headers.get("content-type")?.includes("json") ? response.json() : response.blob();
  const { detail } = await response.json().catch(() => ({}));
  const message = Array.isArray(detail) ? detail[0].msg : detail;
  throw Object.assign(new Error(message ?? "Internal server error. See the server’s terminal for details."), {
    status: response.status,
  });
}

export const get = (path, signal) => sendRequest(path, { signal });

/** `body` is a Blob, a JSON value, or null. */
export function post(path, body, signal) {
  const isJson = body != null && !(body instanceof Blob);
  const headers = { "Content-Type": isJson ? "application/json" : "application/octet-stream" };
  return sendRequest(path, { method: "POST", headers, body: isJson ? JSON.stringify(body) : body, signal });
}

/** Return a function that aborts the signal it last returned and returns a new one. */
export function createSignalFactory() {
  let controller;
  return () => {
    controller?.abort();
    return (controller = new AbortController()).signal;
  };
}

export const readDataUrl = (blob) =>
  new Promise((resolve) =>
    Object.assign(new FileReader(), { onload: (event) => resolve(event.target.result) }).readAsDataURL(blob),
  );

/**
 * The event bus; `status` is the latest status response. Events: "status" and "disconnected" from polling,
 * "rows-changed", "unsaved-changed" and "edit-undone" after edits in this tab, "filter" with a text for Review, and
 * "navigate" with a view name and an optional image.
 */
export const server = Object.assign(new EventTarget(), { status: null });
export const on = (name, listener) => server.addEventListener(name, (event) => listener(event.detail));
export const emit = (name, detail) => server.dispatchEvent(new CustomEvent(name, { detail }));

const nextSignal = createSignalFactory();
let timer;
export async function pollStatus() {
  clearTimeout(timer);
  const signal = nextSignal();
  try {
    emit("status", (server.status = await get("/app/status", signal)));
  } catch (error) {
    if (signal.aborted) return;
    emit("disconnected", error);
  }
  const isBusy = Object.values(server.status?.tasks ?? {}).some((task) => task.label);
  if (!document.hidden) timer = setTimeout(pollStatus, isBusy ? 1000 : 3000);
}
document.addEventListener("visibilitychange", pollStatus);

export const rescanCollection = () => post("/app/rescan").finally(pollStatus);
