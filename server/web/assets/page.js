// What a page can do without: keys and a caption for the map, and following changes as they happen.

const COLUMNS = 16;
/** The least time between two loads of a page, so that a busy server is not asked without end. */
const PACE_MS = 1000;
/** After a load, a page rests this many times as long as that took, since a search can be costly. */
const REST = 10;
/** The server answers well within this, even if nothing changes. */
const SILENCE_MS = 25000;

/** @returns {HTMLElement} */
const main = () => document.querySelector("main") ?? document.body;

/** @param {number} milliseconds */
const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** @param {EventTarget | null} target */
function cellAt(target) {
  const cell = target instanceof Element ? target.closest(".map a") : null;
  return cell instanceof HTMLElement ? cell : null;
}

/** The map is one stop for Tab, and the arrow keys move within it. @param {Element | null} chosen */
function makeOneStop(chosen) {
  const cells = [...document.querySelectorAll(".map a")];
  for (const cell of cells) cell.setAttribute("tabindex", cell === (chosen ?? cells[0]) ? "0" : "-1");
}

/** @param {Event} event */
function describe(event) {
  const [cell, caption] = [cellAt(event.target), document.getElementById("cell")];
  if (!cell || !caption) return;
  caption.textContent = cell.title;
  if (event.type === "focusin") makeOneStop(cell);
}

/** @param {KeyboardEvent} event */
function onKey(event) {
  if (event.altKey || event.ctrlKey || event.metaKey) return;
  if (event.key === "/" && !isTyping()) {
    event.preventDefault();
    document.getElementById("q")?.focus();
  }
  const cell = cellAt(event.target);
  if (!cell) return;
  if (event.key === "Escape") document.getElementById("zoom-out")?.click();
  /** @type {Record<string, number | undefined>} */
  const steps = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -COLUMNS, ArrowDown: COLUMNS };
  const step = steps[event.key];
  if (!step) return;
  event.preventDefault();
  const cells = [...document.querySelectorAll(".map .cell")];
  let at = cells.indexOf(cell) + step;
  while (cells[at] && !cellAt(cells[at] ?? null)) at += step;
  cellAt(cells[at] ?? null)?.focus();
}

const isTyping = () => document.activeElement?.matches("input, textarea, select") ?? false;

/** Whether new content would take something from under the visitor's hands. */
function isBusy() {
  const fields = [...main().querySelectorAll("input")];
  const isSelecting = document.getSelection()?.isCollapsed === false;
  return isSelecting || fields.some((field) => field === document.activeElement || field.value !== field.defaultValue);
}

/** @param {string} words @param {boolean} isLost */
function say(words, isLost = false) {
  const status = document.getElementById("connection");
  if (!status || status.textContent === words) return;
  status.textContent = words;
  status.classList.toggle("lost", isLost);
}

/** @param {string} url */
async function ask(url) {
  const reply = await fetch(url, { signal: AbortSignal.timeout(SILENCE_MS) });
  if (reply.status === 401) location.reload();
  if (reply.status >= 500) throw new Error(reply.statusText);
  return reply;
}

/** Replaces the content, and keeps the focus on what stands in the same place. */
async function refresh() {
  const page = new DOMParser().parseFromString(await (await ask(location.href)).text(), "text/html");
  const fresh = page.querySelector("main");
  if (!fresh || isBusy()) return;
  const stops = () => [...main().querySelectorAll("a, button")];
  const focused = document.activeElement;
  const at = focused ? stops().indexOf(focused) : -1;
  main().replaceWith(fresh);
  makeOneStop(null);
  const href = cellAt(focused) ? null : focused?.getAttribute("href");
  const next = stops().find((stop) => href && stop.getAttribute("href") === href) ?? stops()[at];
  if (at >= 0 && next instanceof HTMLElement) next.focus({ preventScroll: true });
}

async function follow() {
  let isStale = false;
  for (let url = main().dataset.live; url; url = main().dataset.live) {
    // A browser opens only six connections to a server, so a tab that nobody looks at must not keep one.
    while (document.hidden) await pause(PACE_MS);
    let rest = PACE_MS;
    try {
      if (!isStale) say("Live");
      const status = isStale ? 200 : (await ask(url)).status;
      if (status !== 200 && status !== 204) throw new Error(`the server answered ${status}`);
      const hasChanged = status === 200;
      while (hasChanged && isBusy()) {
        say("Changed; waiting for you");
        await pause(PACE_MS);
      }
      const started = performance.now();
      if (hasChanged || main().querySelector("[data-outdated]")) await refresh();
      rest = Math.max(rest, REST * (performance.now() - started));
      isStale = false;
      say("Live");
    } catch {
      isStale = true;
      say("Connection lost; this page may be out of date", true);
    }
    await pause(rest);
  }
  say("");
}

document.addEventListener("mouseover", describe);
document.addEventListener("focusin", describe);
document.addEventListener("keydown", onKey);
makeOneStop(null);
await follow();
