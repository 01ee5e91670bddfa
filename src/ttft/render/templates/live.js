// Asks for the page again and again, and changes only what differs, so the reader keeps their place.
const UPDATE_EVERY_MS = 1000;
const REST_FACTOR = 4;  // A slow update is followed by a longer rest.
const LONGEST_REST_MS = 2000;
const ANSWER_WITHIN_MS = 10000;
const READERS_ATTRIBUTES = ["open", "data-unfolded", "data-digest"];
const main = document.querySelector("main");
const statusLine = document.querySelector("#status");
const base = location.origin + location.pathname;  // Without any password that the address holds.

let updatedAt = new Date();
let isPointerDown = false;  // A chart that is redrawn during a drag loses it.
let anchor = null;  // What stays where it is on the screen.
let heldChanges = 0;
let heldSelectedChanges = 0;
const outdatedCharts = new Set();

function isSelected(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.getRangeAt(0).intersectsNode(node);
}

function isInUse(node) {
  if (isSelected(node)) return true;
  if (!(node instanceof Element)) return false;
  return node.contains(document.activeElement) || node.matches("[open], :has([open])");
}

function hold(node) {
  heldChanges++;
  if (isSelected(node) && node.textContent.trim()) heldSelectedChanges++;
}

function keyOf(node) {
  if (!(node instanceof Element)) return node.nodeName;
  return `${node.nodeName} ${node.dataset.id ?? (node.id || node.classList[0])}`;
}

function patch(old, next) {
  if (!(old instanceof Element)) {
    if (old.data === next.data) return;
    if (isSelected(old)) hold(old);
    else old.data = next.data;
  } else if (old.matches(".chart")) {
    patchChart(old, next);
  } else if (!old.matches(".fetched")) {
    const heldBefore = heldChanges;
    patchFolding(old, next);
    if (next.hasAttribute("data-unchanged")) return;
    patchAttributes(old, next);
    patchChildren(old, next);
    if (next.dataset.digest && heldChanges === heldBefore) old.dataset.digest = next.dataset.digest;
    else delete old.dataset.digest;
  }
}

function patchChart(old, next) {
  if (next.hasAttribute("data-unchanged") || isPointerDown) return;
  old.dataset.figure = next.dataset.figure;
  old.dataset.digest = next.dataset.digest;
  outdatedCharts.add(old);
}

// Old turns fold away, but not from under the reader's eyes.
function patchFolding(old, next) {
  if (!next.hasAttribute("data-folded") || old.hasAttribute("data-folded")) {
    old.toggleAttribute("data-folded", next.hasAttribute("data-folded"));
  } else if (isInUse(old) || old.contains(anchor)) {
    heldChanges++;
  } else {
    old.toggleAttribute("data-folded", true);
  }
}

function patchAttributes(old, next) {
  for (const name of new Set([...old.getAttributeNames(), ...next.getAttributeNames()])) {
    if (READERS_ATTRIBUTES.includes(name) || name === "data-folded") continue;
    const value = next.getAttribute(name);
    if (value === null) old.removeAttribute(name);
    else if (value !== old.getAttribute(name)) old.setAttribute(name, value);
  }
}

function patchChildren(old, next) {
  const unmatched = Map.groupBy(old.childNodes, keyOf);
  const pairs = [...next.childNodes].map(node => [unmatched.get(keyOf(node))?.shift(), node]);
  const outdated = new Set([...unmatched.values()].flat());
  for (const node of outdated) {
    if (isInUse(node)) hold(node);
    else discard(node);
  }
  let cursor = old.firstChild;
  for (const [kept, node] of pairs) {
    while (outdated.has(cursor)) cursor = cursor.nextSibling;
    if (kept) {
      cursor = place(kept, cursor);
      patch(kept, node);
    } else {
      old.insertBefore(node, cursor);
      if (node instanceof Element) welcome(node);
    }
  }
}

// If it came without something that the page has only elsewhere, it is asked for again.
function welcome(element) {
  if (element.matches("[data-unchanged], :has([data-unchanged])")) {
    heldChanges++;
    [element, ...element.querySelectorAll("[data-digest]")].forEach(each => delete each.dataset.digest);
  }
  chartsIn(element).filter(chart => chart.dataset.figure).forEach(drawChart);
}

// Moving a node costs it its focus, selection and scroll position, so others move round it.
// Returns where the next node goes.
function place(node, cursor) {
  const nextElement = cursor instanceof Element ? cursor : cursor?.nextElementSibling;
  if (node === cursor || node === nextElement) return node.nextSibling;
  if (!isInUse(node)) {
    node.parentNode.insertBefore(node, cursor);
    return cursor;
  }
  const isAhead = cursor?.compareDocumentPosition(node) & Node.DOCUMENT_POSITION_FOLLOWING;
  return isAhead ? node.nextSibling : cursor;
}

function chartsIn(node) {
  if (!(node instanceof Element)) return [];
  return node.matches(".chart") ? [node] : [...node.querySelectorAll(".chart")];
}

function discard(node) {
  chartsIn(node).forEach(chart => Plotly.purge(chart));
  node.remove();
}

function isOnScreen(element) {
  const box = element.getBoundingClientRect();
  return box.height > 0 && box.bottom > 0 && box.top < innerHeight;
}

// Best first: what is being read, and then, unless the page is at its top, whatever is in view.
function anchors() {
  const selected = getSelection().isCollapsed ? null : getSelection().anchorNode.parentElement;
  const used = [document.activeElement, selected, ...main.querySelectorAll("[open]")];
  const landmarks = scrollY ? main.querySelectorAll("h1, h2, h3, summary, tr, .chart") : [];
  return [...used, ...landmarks].filter(each => main.contains(each) && isOnScreen(each));
}

function show(next) {
  const places = anchors().map(element => [element, element.getBoundingClientRect().top]);
  anchor = places[0]?.[0] ?? null;
  heldChanges = heldSelectedChanges = 0;
  patchChildren(main, next);
  const [element, top] = places.find(([element]) => element.checkVisibility()) ?? [];
  if (element) scrollBy(0, element.getBoundingClientRect().top - top);
  drawChartsInView();
}

// Drawing thousands of dots is most of an update's work, so a chart waits until it can be seen.
function drawChartsInView() {
  for (const chart of outdatedCharts) {
    if (chart.isConnected && !isOnScreen(chart)) continue;
    outdatedCharts.delete(chart);
    if (chart.isConnected) drawChart(chart);
  }
}

function tell(trouble) {
  const time = updatedAt.toLocaleTimeString();
  let text = `Updated at ${time}.`;
  if (heldSelectedChanges) text += " The text that you selected is held as it was.";
  statusLine.textContent = trouble ? `${trouble} These are its figures from ${time}.` : text;
  statusLine.classList.toggle("stopped", Boolean(trouble));
}

async function fetchText(route) {
  const response = await fetch(base + route, { signal: AbortSignal.timeout(ANSWER_WITHIN_MS) })
    .catch(() => Promise.reject(new Error("The proxy does not answer.")));
  if (response.ok) return response.text();
  const refusal = await response.json().catch(() => null);
  throw new Error(refusal?.error?.message ?? `The proxy answers with HTTP ${response.status}.`);
}

async function update() {
  const started = performance.now();
  if (!document.hidden) {  // The model may need the processor more.
    try {
      const digests = [...main.querySelectorAll("[data-digest]")].map(each => each.dataset.digest);
      const text = await fetchText(`update?has=${digests.join(",")}`);
      show(new DOMParser().parseFromString(text, "text/html").querySelector("main"));
      updatedAt = new Date();
      tell();
    } catch (error) {
      tell(error.message);
    }
  }
  const restMs = Math.min(REST_FACTOR * (performance.now() - started), LONGEST_REST_MS);
  setTimeout(update, Math.max(UPDATE_EVERY_MS, restMs));
}

async function fetchDifference({ target: turn }) {
  const box = turn.querySelector(".fetched:not([data-is-filled])");
  if (!turn.open || !box) return;
  try {
    box.innerHTML = await fetchText(`difference?id=${encodeURIComponent(turn.dataset.id)}`);
    box.toggleAttribute("data-is-filled", true);
  } catch (error) {
    box.textContent = error.message;
  }
}

main.addEventListener("toggle", fetchDifference, true);
addEventListener("scroll", drawChartsInView, { passive: true });
addEventListener("pointerdown", () => { isPointerDown = true; }, true);
for (const type of ["pointerup", "pointercancel", "blur"]) {
  addEventListener(type, () => { isPointerDown = false; }, type !== "blur");
}
tell();
setTimeout(update, UPDATE_EVERY_MS);
