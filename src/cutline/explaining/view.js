// The interactive view of an explanation: hovering over a word, or selecting it by keyboard, highlights its region.
// It adds no inline style or script, and builds no markup from text, so it runs under a strict Content-Security-Policy.
"use strict";

/**
 * Replace the content of `container`. `data` is `Explanation.to_json(viewer=True)`, and `imageUrl` is the URL of the
 * upright image. The promise resolves once the first word is drawn. Nothing is attached outside `container`.
 */
async function cutlineExplanation(container, data, imageUrl) {
  // These values match maps.py and figure.py.
  const BLUR_SIGMA = 0.065, DIM_COLOR = [12, 14, 24], DIM_OPACITY = 0.76;
  const OUTLINE_COLOR = [255, 196, 61], OUTLINE_THRESHOLD = 0.5;
  const OVERLAY_SIZE = 720;

  function createElement(tag, attributes = {}, ...children) {
    const element = document.createElement(tag);
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
    element.append(...children);
    return element;
  }
  const range = (count) => Array.from({ length: count }, (_, index) => index);
  const formatPercent = (value) => (value < 0.0005 ? "<0.1%" : `${(100 * value).toFixed(value < 0.1 ? 1 : 0)}%`);
  const getThird = (fraction) => Math.min(2, Math.floor(3 * fraction));
  const describePoint = (x, y) => [
    ["top left", "top", "top right"], ["left", "center", "right"], ["bottom left", "bottom", "bottom right"],
  ][getThird(y)][getThird(x)];
  const describeBox = ([left, top, right, bottom]) => describePoint((left + right) / 2, (top + bottom) / 2);

  // The image and its canvas overlay.

  const image = createElement("img", { alt: data.image || "The image", src: imageUrl });
  const overlay = createElement("canvas", { "aria-hidden": "true" });
  const stage = createElement("div", { class: "cx-stage" }, image, overlay);
  const status = createElement("p", { class: "cx-status", role: "status" });
  const controls = createElement("div", { class: "cx-controls" });

  function buildResamplingMatrix(gridSize, size, smooth) {
    return range(size).map((pixel) => {
      const position = (pixel + 0.5) / size;
      const kernel = range(gridSize).map((cell) => smooth
        ? Math.exp(-0.5 * ((position - (cell + 0.5) / gridSize) / BLUR_SIGMA) ** 2)
        : +(Math.floor(position * gridSize) === cell));
      const total = kernel.reduce((a, b) => a + b);
      return kernel.map((value) => value / total);
    });
  }

  function drawHeatmap(cells, smooth) {
    const { width, height } = overlay, gridSize = cells.length, intensity = new Float32Array(width * height);
    const columnKernels = buildResamplingMatrix(gridSize, width, smooth);
    const resampledRows = cells.map((row) =>
      columnKernels.map((kernel) => kernel.reduce((sum, value, n) => sum + value * row[n], 0)));
    buildResamplingMatrix(gridSize, height, smooth).forEach((kernel, y) => kernel.forEach((fraction, row) => {
      if (fraction > 1e-5) for (let x = 0; x < width; x++) intensity[y * width + x] += fraction * resampledRows[row][x];
    }));
    const peak = intensity.reduce((a, b) => Math.max(a, b), 1e-30), threshold = OUTLINE_THRESHOLD * peak;
    const pixels = new ImageData(width, height);
    for (let y = 0, at = 0; y < height; y++) {
      for (let x = 0; x < width; x++, at++) {
        const left = intensity[at - (x > 0)], right = intensity[at + (x < width - 1)];
        const above = intensity[at - (y > 0) * width], below = intensity[at + (y < height - 1) * width];
        // The outline's coverage of this pixel. In a smoothed map, the gradient gives the distance to the contour.
        const slope = Math.sqrt((right - left) ** 2 + (below - above) ** 2) / 2 + 1e-9;
        const coverage = smooth
          ? Math.max(0, Math.min(1, 1.6 - Math.abs(intensity[at] - threshold) / slope))
          : +(Math.min(left, right, above, below) < threshold && Math.max(left, right, above, below) >= threshold);
        const dimming = DIM_OPACITY * (1 - intensity[at] / peak) ** 2 * (1 - coverage);
        const alpha = coverage + dimming;
        for (let n = 0; n < 3; n++) {
          pixels.data[4 * at + n] = (OUTLINE_COLOR[n] * coverage + DIM_COLOR[n] * dimming) / (alpha || 1);
        }
        pixels.data[4 * at + 3] = 255 * alpha;
      }
    }
    overlay.getContext("2d").putImageData(pixels, 0, 0);
  }

  // The text. Its words are a radio group: one stop for Tab, and the arrow keys move within it.

  const characters = Array.from(data.text); // Offsets count code points.
  const text = createElement("p", {
    class: "cx-text", dir: "auto", role: "radiogroup", "aria-label": "Words of the text",
  });
  const words = data.words.map((word, index) => {
    const className = word.known ? "cx-word" : "cx-word cx-unknown";
    const element = createElement("span", { class: className, role: "radio" }, word.text);
    text.append(characters.slice(data.words[index - 1]?.end ?? 0, word.start).join(""), element);
    element.addEventListener("pointermove", () => isEnabled(index) && activeIndex !== index && showWord(index));
    element.addEventListener("click", () => isEnabled(index) && selectWord(index, true));
    return element;
  });
  text.append(characters.slice(data.words.at(-1).end).join(""));
  let selectedIndex = 0, activeIndex = -1, isEnabled = () => true;

  function showWord(index) {
    words[activeIndex]?.classList.remove("cx-active");
    words[(activeIndex = index)].classList.add("cx-active");
    return draw(index);
  }

  function selectWord(index, focus) {
    selectedIndex = index;
    words.forEach((word, n) => {
      word.tabIndex = n === index ? 0 : -1;
      word.setAttribute("aria-checked", n === index);
      word.setAttribute("aria-disabled", !isEnabled(n));
    });
    if (focus) words[index].focus();
    return showWord(index);
  }

  text.addEventListener("pointerleave", () => activeIndex !== selectedIndex && showWord(selectedIndex));
  text.addEventListener("keydown", (event) => {
    const enabled = range(words.length).filter(isEnabled), at = enabled.indexOf(selectedIndex);
    const right = getComputedStyle(text).direction === "rtl" ? -1 : 1;
    const next = {
      ArrowRight: at + right, ArrowLeft: at - right, ArrowDown: at + 1, ArrowUp: at - 1, Home: 0, End: -1,
    }[event.key];
    if (next === undefined || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    event.stopPropagation();
    selectWord(enabled.at(next % enabled.length), true);
  });

  function addControl(label, input, onChange = () => showWord(selectedIndex)) {
    input.addEventListener("change", onChange);
    controls.append(createElement("label", {}, ...(input.type === "checkbox" ? [input, label] : [label, input])));
    return input;
  }
  const setStatus = (word, rest) => status.replaceChildren(createElement("bdi", {}, word.text), rest);

  // One heatmap per word.

  function createHeatmapView() {
    const smooth = addControl("Smooth", createElement("input", { type: "checkbox" }));
    const imageOnly = addControl("Image only", createElement("input", { type: "checkbox" }), () =>
      (overlay.hidden = imageOnly.checked));
    smooth.checked = data.smooth;
    return (index) => {
      const word = data.words[index], gridSize = word.map.length, peak = Math.max(0, word.map.flat().indexOf(1));
      drawHeatmap(word.map, smooth.checked);
      const column = peak % gridSize, row = Math.floor(peak / gridSize);
      const location = describePoint((column + 0.5) / gridSize, (row + 0.5) / gridSize);
      const probability = word.probability === null ? ""
        : ` Probability after the words before it: ${formatPercent(word.probability)}.`;
      const detail = word.known ? probability : " It is not in the model's vocabulary.";
      setStatus(word, ` is strongest at the ${location}.${detail}`);
    };
  }

  // ADARIBERT: word-to-patch and word-to-word attention for any layer and head.

  function createAttentionView() {
    const addSelect = (label, count, value) => {
      const options = range(count).map((n) => createElement("option", {}, n ? `${n - 1}` : "Mean"));
      const select = addControl(label, createElement("select", {}, ...options));
      return Object.assign(select, { selectedIndex: (value ?? -1) + 1 });
    };
    const layer = addSelect("Layer", data.heads.length, data.layer);
    const head = addSelect("Head", data.heads[0].length, data.head);
    const adjectivesOnly = addControl("Adjectives only", createElement("input", { type: "checkbox" }), () =>
      selectWord(isEnabled(selectedIndex) ? selectedIndex : range(words.length).find(isEnabled)));
    adjectivesOnly.disabled = !data.words.some((word) => word.adjective);
    isEnabled = (index) => !adjectivesOnly.checked || data.words[index].adjective;

    const patches = createElement("ol", { class: "cx-patches" }), topList = createElement("ol", { class: "cx-bars" });
    const contextList = createElement("ol", { class: "cx-bars cx-context" });
    const graph = createElement("canvas", { class: "cx-graph", width: 2400, height: 160, role: "img" });
    const createPanel = (title, body) => createElement("section", {}, createElement("h2", {}, title), body);
    root.classList.add("cx-multihead");
    root.append(createElement("div", { class: "cx-panels" },
      createPanel("Strongest patches", patches), createPanel("Strongest words", topList),
      createPanel("Neighboring words", contextList), createPanel("Over the whole text", graph)));

    const headCache = new Map();
    function loadAttention() {
      const packed = data.heads[layer.selectedIndex][head.selectedIndex];
      if (!headCache.has(packed)) {
        const deflated = new Blob([Uint8Array.from(atob(packed), (character) => character.charCodeAt(0))]);
        headCache.set(packed, new Response(deflated.stream().pipeThrough(new DecompressionStream("deflate"))).json());
      }
      return headCache.get(packed);
    }

    const toPixelRect = ([left, top, right, bottom], width, height) =>
      [left * width, top * height, (right - left) * width, (bottom - top) * height];

    function drawPatchBoxes(topPatches, weights) {
      const context = overlay.getContext("2d");
      const boxes = topPatches.map((n) => toPixelRect(data.boxes[n], overlay.width, overlay.height));
      context.reset();
      context.fillStyle = `rgba(${DIM_COLOR}, 0.6)`;
      context.fillRect(0, 0, overlay.width, overlay.height);
      for (const box of boxes) context.clearRect(...box);
      Object.assign(context, { font: "600 24px system-ui, sans-serif", textAlign: "center", lineWidth: 4 });
      for (const rank of range(topPatches.length).reverse()) {
        const [x, y, width, height] = boxes[rank], whiteness = 1 - weights[rank] / (weights[0] || 1);
        const color = OUTLINE_COLOR.map((value) => value + (255 - value) * whiteness);
        context.strokeStyle = context.fillStyle = `rgb(${color})`;
        context.strokeRect(x + 2, y + 2, width - 4, height - 4);
        context.fillRect(x, y, 36, 30);
        context.fillStyle = `rgb(${DIM_COLOR})`;
        context.fillText(rank + 1, x + 18, y + 24);
      }
    }

    function createPatchItem(patch, rank, weight) {
      const label = `Patch at the ${describeBox(data.boxes[patch])}`;
      const canvas = createElement("canvas", { width: 128, height: 128, role: "img", "aria-label": label });
      const box = toPixelRect(data.boxes[patch], image.naturalWidth, image.naturalHeight);
      const [width, height] = box.slice(2).map((length) => (128 * length) / Math.max(box[2], box[3]));
      canvas.getContext("2d").drawImage(image, ...box, (128 - width) / 2, (128 - height) / 2, width, height);
      return createElement("li", {}, canvas, createElement("b", {}, `${rank + 1}`), ` ${formatPercent(weight)}`);
    }

    function renderBars(list, [indices, weights], wordIndex) {
      const maxWeight = Math.max(...weights) || 1;
      list.replaceChildren(...indices.map((index, n) => {
        const row = createElement("li", { "aria-current": index === wordIndex },
          createElement("bdi", {}, data.words[index].text), " ", createElement("span", {}, formatPercent(weights[n])));
        row.style.setProperty("--fraction", weights[n] / maxWeight);
        return row;
      }));
    }

    function drawGraph({ graph: levels, words: [[peak], [weight]] }, wordIndex) {
      const context = graph.getContext("2d"), step = graph.width / levels.length;
      context.reset();
      context.fillStyle = `rgb(${OUTLINE_COLOR})`;
      context.fillRect(wordIndex * step, 0, step, graph.height);
      context.fillStyle = "#6d7fd6";
      Array.from(levels).forEach((level, n) =>
        context.fillRect((n + 0.1) * step, graph.height, 0.8 * step, (-graph.height * parseInt(level, 16)) / 15));
      graph.title = `The highest, ${formatPercent(weight)}, is word ${peak + 1}: ${data.words[peak].text}`;
      graph.setAttribute("aria-label", `Attention to each of the ${levels.length} words, in order. ${graph.title}`);
    }

    let latestRequest = 0;
    return async (index) => {
      const request = ++latestRequest, wordAttention = (await loadAttention())[index];
      const [topPatches, weights] = wordAttention.patches;
      if (request !== latestRequest) return;
      drawPatchBoxes(topPatches, weights);
      patches.replaceChildren(...topPatches.map((patch, rank) => createPatchItem(patch, rank, weights[rank])));
      renderBars(topList, wordAttention.words, index);
      renderBars(contextList, wordAttention.near, index);
      drawGraph(wordAttention, index);
      const location = describeBox(data.boxes[topPatches[0]]), percent = formatPercent(wordAttention.picture);
      setStatus(data.words[index], ` gives the image ${percent} of its attention, most at the ${location}.`);
    };
  }

  const selectionLabels = ["layer", "head"]
    .filter((n) => !data.heads && data[n] !== null).map((n) => `, ${n} ${data[n]}`);
  const score = data.score === undefined ? ""
    : ` Probability that the text matches the image: ${formatPercent(data.score)}.`;
  const about = createElement("p", { class: "cx-about" },
    "Model: ", createElement("bdi", {}, data.model), `. Map: ${data.method}${selectionLabels.join("")}.${score}`);
  const hint = createElement("p", { class: "cx-about" },
    "Hover over a word, or use the arrow keys. Click a word to select it.");
  const footer = createElement("div", {}, hint, about);
  const sidebar = createElement("div", { class: "cx-side" }, text, status, controls, footer);
  const root = createElement("div", { class: "cx" }, stage, sidebar);
  const draw = data.heads ? createAttentionView() : createHeatmapView();
  try {
    await image.decode();
  } catch {
    return container.replaceChildren(createElement("p", { role: "alert" }, "The image could not be displayed."));
  }
  const scale = OVERLAY_SIZE / Math.max(image.naturalWidth, image.naturalHeight);
  overlay.width = Math.max(1, Math.round(image.naturalWidth * scale));
  overlay.height = Math.max(1, Math.round(image.naturalHeight * scale));
  root.style.setProperty("--aspect", image.naturalWidth / image.naturalHeight);
  container.replaceChildren(root);
  // Short words, such as articles, seldom have a region of their own.
  await selectWord(Math.max(0, data.words.findIndex((word) => word.adjective ?? word.text.length > 2)));
}
