// Shared components for an image, its review state and its confidence.
import { formatPercent, h } from "./dom.js";
import { get, readDataUrl } from "./server.js";

export const STATE_LABELS = {
  draft: "Draft",
  accepted: "Accepted",
  written: "Has text",
  waiting: "No draft yet",
  failed: "Failed",
};
export const DOUBT_LABELS = {
  doubtful: "low for this model",
  unfamiliar: "unlike its training images",
  blank: "blank image",
};

/** Fetch `url` with the token, which an <img> cannot send by itself, and show it in `element`. */
async function loadImage(element, url, signal) {
  try {
    element.src = url.startsWith("data:") ? url : await readDataUrl(await get(url, signal));
  } catch {
    if (!signal?.aborted) element.dispatchEvent(new Event("error"));
  }
}

const showError = ({ target }) => target.replaceWith(h("span.broken", "Cannot be shown"));
const createImageElement = (alt, attributes) =>
  h("img", { alt, draggable: "false", decoding: "async", onerror: showError, ...attributes });

export function createImage(url, alt = "", attributes = {}) {
  const element = createImageElement("", attributes);
  loadImage(element, url).then(() => (element.alt = alt)); // Set after loading, or the text would flash.
  return element;
}

// A thumbnail loads while it is near the viewport. Aborting its request removes that from the server's queue.
const controllers = new WeakMap();
const observer = new IntersectionObserver(
  (entries) => {
    for (const { target, isIntersecting } of entries) {
      controllers.get(target)?.abort();
      if (!isIntersecting || target.src) continue;
      controllers.set(target, new AbortController());
      loadImage(target, target.dataset.url, controllers.get(target).signal);
    }
  },
  { scrollMargin: "400px" },
);

/** A search hit in a clip has a `timestamp`, and shows that frame. */
const getImageUrl = ({ id, fingerprint, timestamp }, large) =>
  `/app/images/${id}/jpeg?large=${large}&fingerprint=${fingerprint ?? ""}` +
  (timestamp == null ? "" : `&timestamp=${timestamp}`);
export const preloadImage = (row) => createImage(getImageUrl(row, true));

export function createThumbnail(row) {
  const element = createImageElement("", { "data-url": getImageUrl(row, false) });
  observer.observe(element);
  return element;
}

/** The thumbnail is a placeholder until the large image has loaded. For a video, that image is the player's poster. */
export function createLargeImage(row) {
  const thumbnail = createImage(getImageUrl(row, false), "", { onerror: () => thumbnail.remove() });
  const onload = ({ target }) => {
    thumbnail.remove();
    if (row.is_video) showPlayer(row, target);
  };
  return h("div.viewer", thumbnail, createImage(getImageUrl(row, true), row.name, { onload }));
}

/** Replace `image` with a player. It plays at once, muted, only from a search hit. */
async function showPlayer({ id, name, timestamp }, image) {
  const url = await get(`/app/videos/${id}/url`).catch(() => null);
  if (!url || !image.isConnected) return;
  const showStill = () =>
    player.replaceWith(
      h("img", { src: image.src, alt: name }),
      h("p.player-error", { role: "status" }, "This browser cannot play this video."),
    );
  const player = h("video", {
    src: `${url}#t=${timestamp ?? 0}`,
    poster: image.src,
    "aria-label": name,
    controls: true,
    playsinline: true,
    preload: "none",
    onerror: showStill,
    onloadedmetadata: () => player.videoWidth || showStill(), // Only the sound is supported.
  });
  player.muted = player.autoplay = timestamp != null;
  image.replaceWith(player);
}

/** Return the label of a clip's tile, which gives the time of a search hit. */
export function formatClipLabel({ is_video: isVideo, timestamp }) {
  if (timestamp == null) return isVideo ? "Video" : null;
  const time = new Date(1000 * timestamp).toISOString().slice(11, 19);
  return `${isVideo ? "Video" : "GIF"} at ${time.replace(/^(00:0?|0)/, "")}`;
}

export const createStateBadge = (row) => h(`span.badge.${row.state}`, STATE_LABELS[row.state]);

export function createConfidenceMeter({ confidence, doubt }) {
  if (confidence == null) return null;
  const bar = h("span.meter", { "aria-hidden": true });
  bar.style.setProperty("--fraction", confidence);
  return h(
    doubt ? "span.confidence.doubt" : "span.confidence",
    bar,
    h("span.visually-hidden", "Confidence "),
    formatPercent(confidence),
  );
}

export const createDoubtLabel = (row) => row.doubt && h("span.doubt", DOUBT_LABELS[row.doubt]);

export const createDoubtfulPhrase = ({ doubtful_phrase: phrase }) =>
  phrase && h("p.doubtful-phrase", "Least certain: ", h("mark", phrase));

/** Return a function that opens the file dialog and passes the selected files to `onSelect`. */
export function createFilePicker(onSelect, multiple = false) {
  const input = h("input", { type: "file", multiple, accept: "image/*,.heic,.heif,.tif,.tiff" });
  input.onchange = () => {
    if (input.files.length) onSelect(...input.files);
    input.value = "";
  };
  return () => input.click();
}
