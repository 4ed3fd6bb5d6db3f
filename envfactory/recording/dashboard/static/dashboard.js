// Extends Visdom's page through its controls and its socket, and keeps the list of runs up to date.
"use strict";

const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
const findElement = (selector) => document.querySelector(selector);
const isComparison = () => location.pathname.startsWith("/compare/");

function waitUntilIdle() {
  return new Promise((resolve) => {
    if (window.requestIdleCallback) window.requestIdleCallback(resolve, { timeout: 5000 });
    else setTimeout(resolve, 40); // Safari has no requestIdleCallback.
  });
}

// These outlive a socket, because Visdom keeps its panes when it reconnects.
const receivedPaneIds = new Set();
const runColors = {};

// Visdom applies a message after 100 ms, to the layout from when it arrived, which undoes any change in between.
// This socket therefore buffers messages while the user drags a pane, and dispatches them in batches.
class BufferedSocket extends WebSocket {
  pendingMessages = new Set();
  paneWidths = new Map();
  titles = [];

  constructor(url) {
    super(url);
    this.addEventListener("message", (event) => {
      event.stopImmediatePropagation();
      const message = JSON.parse(event.data);
      if (message.type === "text") {
        for (const pending of this.pendingMessages) {
          if (pending.id === message.id) this.pendingMessages.delete(pending);
        }
      }
      this.pendingMessages.add(message);
    });
    this.addEventListener("open", () => this.dispatchUntilClosed());
    this.addEventListener("close", () => {
      if (!this.isPaused) reconnect();
    });
  }

  close() {
    this.isPaused = true; // The user has clicked "online".
    super.close();
  }

  send(text) {
    if (this.isClearing) return;
    const message = JSON.parse(text);
    if (message.cmd === "close" && isComparison()) return; // Visdom would close the pane on the first page.
    if (message.cmd === "layout_item_update") localStorage[`envfactory resized ${message.win}`] = true;
    if (message.cmd === "close") this.paneWidths.clear();
    super.send(text);
  }

  async dispatchUntilClosed() {
    while (this.readyState === WebSocket.OPEN) {
      let hasLayoutChanged = false;
      if (!dragStartEvent) hasLayoutChanged = this.dispatchPendingMessages();
      await sleep(110); // Wait for Visdom to apply the messages.
      await waitUntilIdle(); // Wait for rendering, which has no time bound on a busy machine.
      // A pane may render later still. A pane with a new title may also have a new type, as in logs of 0.1.0.
      const previousTitles = this.titles;
      this.titles = getRenderedTitles();
      const hasNewPane =
        this.titles.length > previousTitles.length || this.titles.some((title) => !previousTitles.includes(title));
      if ((hasLayoutChanged || hasNewPane) && !dragStartEvent) this.needsSorting = true;
      if (this.needsSorting && !document.fullscreenElement) { // Moving an element would end its full screen.
        this.needsSorting = false;
        sortPanes();
      }
    }
  }

  // Removes the panes of an earlier connection, and returns whether their removal has been rendered.
  // Until then, any other message would restore them. The server then sends those that it still has.
  clearPanes() {
    if (!receivedPaneIds.size || !getRenderedTitles().length) {
      receivedPaneIds.clear();
      return true;
    }
    const savedLayout = { ...localStorage };
    this.isClearing = true; // Visdom would close each pane on the server too, and delete its saved layout.
    for (const id of receivedPaneIds) this.onmessage({ data: JSON.stringify({ command: "close", data: id }) });
    this.isClearing = false;
    Object.assign(localStorage, savedLayout);
    return false;
  }

  // Passes the buffered messages to Visdom, and returns whether a pane is new or has a new size.
  dispatchPendingMessages() {
    let hasLayoutChanged = false;
    let hasRequestedComparison = false;
    for (const message of this.pendingMessages) {
      if (message.command === "register" && !this.clearPanes()) break;
      const videoMenu = videoMenus.get(message.id);
      if (videoMenu?.isInUse) continue;
      if (videoMenu?.isFullScreen) { // Replacing the pane would end full screen, so only the source changes.
        videoMenu.playInPlace(message);
        continue;
      }
      this.pendingMessages.delete(message);
      for (const { value } of message.command === "window_update" ? message.content : []) [value].flat().forEach(recordColor);
      if (message.command.startsWith("window") && !message.has_compare && this.isComparing) {
        if (hasRequestedComparison) continue; // Each such message makes Visdom request the entire comparison again.
        hasRequestedComparison = true;
      }
      if (message.command === "undo_state") this.isComparing = false; // This follows the panes of a single page.
      try {
        if (message.command === "window" && this.preparePane(message)) hasLayoutChanged = true;
        this.onmessage({ data: JSON.stringify(message) });
      } catch (error) {
        reportError(error); // One invalid pane must not block the others.
      }
    }
    return hasLayoutChanged;
  }

  // Modifies `pane` for display, and returns whether it is new or has a new size.
  preparePane(pane) {
    receivedPaneIds.add(pane.id);
    if (pane.type === "plot") {
      pane.content.data.forEach(recordColor);
      for (const trace of pane.content.data) trace.scene ??= "scene"; // See DISABLE_NOTES in panes.py.
    }
    if (pane.has_compare) {
      this.isComparing = true;
      for (const trace of pane.content.data ?? []) {
        if (!trace.meta?.name || trace.name === trace.meta.name) continue;
        const page = trace.name.slice(0, -trace.meta.name.length - 1); // Visdom prepends the unescaped page name.
        const lines = page.match(/.{1,50}/gu).map(escapePlotlyText); // Plotly does not wrap a legend entry.
        trace.name = `${lines.join("<br>")}: ${page.length > 25 ? "<br>" : ""}${trace.meta.name}`;
      }
    }
    if (pane.id.startsWith("video-")) pane.content = replaceDataUrl(pane);
    if (localStorage[`envfactory resized ${pane.id}`]) {
      // Keep the size that the user has set.
      pane.width = null;
      pane.height = null;
    }
    sortKeys.set(pane.title, 1e6 * getTypeOrder(pane) + (pane.i ?? 0));
    const key = `${pane.eid} ${pane.id}`;
    const isUnchanged = this.paneWidths.has(key) && this.paneWidths.get(key) === pane.width;
    this.paneWidths.set(key, pane.width);
    return !isUnchanged;
  }
}
window.WebSocket = BufferedSocket;

const escapePlotlyText = (text) => text.replace(/[&<>$]/g, (character) => `&#${character.charCodeAt(0)};`);

function recordColor(trace) {
  if (trace?.meta?.key && trace.legendgroup) runColors[trace.legendgroup] = trace.line.color;
}

// An averaged run is hidden until the user clicks it in the legend. The server cannot set `visible`, because Visdom
// replaces it with the previous value of each trace.
addEventListener("DOMContentLoaded", () => {
  if (!window.Plotly) return; // The list of runs has no plots.
  const drawPlot = Plotly.react;
  Plotly.react = (element, traces, ...options) => {
    for (const trace of traces) {
      if (trace.meta?.is_averaged) trace.visible ??= "legendonly";
    }
    return drawPlot(element, traces, ...options);
  };
});

// Visdom requests each selection of pages with a POST to its unescaped URL. The address bar follows that URL.
const openRequest = XMLHttpRequest.prototype.open;
XMLHttpRequest.prototype.open = function (method, url, ...options) {
  const [, route, pages] = /^\/(env|compare)\/(.+)$/.exec(String(url).replace(location.origin, "")) ?? [];
  if (method === "POST" && route) {
    history.replaceState(null, "", `/${route}/${pages.split("+").map(encodeURIComponent).join("+")}`);
    document.body.classList.toggle("envfactory-comparison", isComparison());
  }
  openRequest.call(this, method, url, ...options);
};

// Visdom names the export of a pane by a random ID, so downloads are renamed after the pane's title.
let clickedPaneTitle = null;
const clickLink = HTMLElement.prototype.click;
HTMLAnchorElement.prototype.click = function () {
  if (this.download && clickedPaneTitle) {
    const stem = [...clickedPaneTitle.replace(/[^\p{L}\p{N}.=-]+/gu, "_")].slice(0, 80).join("");
    this.download = stem + (/\.\w+$/.exec(this.download)?.[0] ?? "");
  }
  clickLink.call(this);
};

function showAlert(textContent) {
  const element = Object.assign(document.createElement("div"), { className: "envfactory-alert", textContent });
  element.setAttribute("role", "alert");
  document.body.append(element);
  setTimeout(() => element.remove(), 8000);
}

// Chromium never frees the data URL of a video that it has played, but it does free a blob.
const blobUrls = new Map();

// Returns a pane's content with a blob URL instead of its video's data URL.
function replaceDataUrl({ id, content }) {
  const [prefix, base64, suffix] = content.split(/data:video\/mp4;base64,([^"]*)/);
  if (!base64) return content;
  const binary = atob(base64);
  const bytes = new Uint8Array(binary.length);
  for (let index = 0; index < binary.length; index++) bytes[index] = binary.charCodeAt(index);
  const previousUrl = blobUrls.get(id);
  setTimeout(() => URL.revokeObjectURL(previousUrl), 2000); // By then, its video element has been removed.
  blobUrls.set(id, URL.createObjectURL(new Blob([bytes], { type: "video/mp4" })));
  return prefix + blobUrls.get(id) + suffix;
}

const isServerHealthy = () => fetch("/health").then((response) => response.ok, () => false);

async function reconnect() {
  do {
    await sleep(1000);
  } while (!(await isServerHealthy()));
  await fetch("/envfactory/colors", { method: "POST", body: JSON.stringify(runColors) }).catch(() => null);
  findElement(".navbar-form .btn-danger")?.click();
}

// Visdom looks up its bin packer by this name. The default one fills gaps with later panes, which reorders them.
window.Bin = {
  ShelfFirst: class {
    constructor(content) {
      this.content = content;
    }

    position(paneIndex, columnCount) {
      let x = 0;
      let y = 0;
      let bottom = 0;
      let previousRowEnd = columnCount;
      for (const [index, { width, height }] of this.content.entries()) {
        // The grid would move a pane up into the previous row if there were no pane above it.
        if (x + width > columnCount || x > previousRowEnd - 0.01) {
          previousRowEnd = x || columnCount;
          x = 0;
          y = bottom;
        }
        if (index === paneIndex) return { x, y };
        x += width;
        bottom = Math.max(bottom, y + height);
      }
      return { x: 0, y: bottom };
    }
  },
};

// Sort keys by pane title: videos, then curves, then settings, each in the order of arrival at the server.
const sortKeys = new Map();
const isVideo = (pane) => pane.id.startsWith("video-") || pane.content.includes("<video");
const getRenderedTitles = () => [...document.querySelectorAll(".bar > div.pull-right")].map((bar) => bar.textContent);
const getManualLayoutKey = () => `envfactory moved ${findElement(".rc-tree-select")?.innerText}`;

function getTypeOrder(pane) {
  if (pane.type !== "text") return 1;
  return isVideo(pane) ? 0 : 2;
}

// Visdom's filter permanently moves matching panes to the front, so a sequence of filters performs a radix sort.
function sortPanes() {
  const filterInput = findElement(".navbar-form input.form-control");
  if (!filterInput || localStorage[getManualLayoutKey()]) return;
  const titles = [...new Set(getRenderedTitles())];
  titles.sort((a, b) => sortKeys.get(a) - sortKeys.get(b));
  const patterns = titles.map((title) => title.replace(/\W/g, "\\$&"));
  const filters = [];
  for (let bit = 1; bit < titles.length; bit *= 2) {
    filters.push(`^(${patterns.filter((_, index) => !(index & bit)).join("|")})$`);
  }
  for (const text of [...filters, filterInput.value]) {
    // The native setter and an input event simulate typing.
    Object.getOwnPropertyDescriptor(HTMLInputElement.prototype, "value").set.call(filterInput, text);
    filterInput.dispatchEvent(new Event("input", { bubbles: true }));
  }
  findElement(".no-focus").dispatchEvent(new Event("focusout", { bubbles: true })); // Filtering focuses the last pane.
}

let dragStartEvent = null;
addEventListener("pointerdown", (event) => {
  const opensMenu = event.button || event.target.closest("select, video"); // A menu consumes the pointerup event.
  dragStartEvent = event.target.closest(".react-grid-item") && !opensMenu ? event : null;
}, true);
addEventListener("pointercancel", () => {
  dragStartEvent = null;
}, true);
addEventListener("pointerup", (event) => {
  if (dragStartEvent?.target.closest(".bar")) {
    const distance = Math.hypot(event.x - dragStartEvent.x, event.y - dragStartEvent.y);
    if (distance > 20) localStorage[getManualLayoutKey()] = true;
  }
  dragStartEvent = null;
}, true);

addEventListener("pointerover", ({ target }) => {
  if (target.matches(".bar > div.pull-right")) target.title = target.textContent; // The title may be truncated.
});

addEventListener("click", async (event) => {
  if (event.target.closest(".window, .navbar-form")) {
    clickedPaneTitle = event.target.closest(".window")?.querySelector(".bar > div.pull-right").textContent;
  }
  if (event.target.closest(".navbar-brand")) location.href = "/";
  if (event.target.closest("button[title=Repack]")) {
    localStorage.removeItem(getManualLayoutKey());
    sortPanes();
  }
  const video = event.target.closest("button[title=save]")?.closest(".window").querySelector("video");
  if (!video) return;
  event.stopPropagation(); // Visdom would save the pane's HTML.
  const download = video.nextElementSibling?.currentVideo?.file ?? "video";
  const response = await fetch(video.src, { cache: "no-cache" }).catch(() => null);
  if (!response?.ok) {
    showAlert(`Cannot download ${download}: ${response ? "the file no longer exists" : "the server is offline"}.`);
    return;
  }
  const href = URL.createObjectURL(await response.blob());
  clickLink.call(Object.assign(document.createElement("a"), { href, download }));
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}, true);

// A video's caption. If the server can read the run's files, it becomes a menu of all recorded episodes.
const videoMenus = new Map();

customElements.define("envfactory-videos", class extends HTMLElement {
  connectedCallback() {
    const previous = videoMenus.get(this.dataset.window);
    videoMenus.set(this.dataset.window, this);
    this.videoElement = this.previousElementSibling;
    this.latestVideo = { file: this.dataset.file, address: this.videoElement.src, text: `${this.textContent} (latest)` };
    this.listUrl = this.dataset.others;
    if (!this.listUrl) return;
    this.menu = Object.assign(document.createElement("select"), { title: "Select an episode" });
    this.menu.onchange = () => this.selectVideo(this.videos[this.menu.selectedIndex - 1]);
    this.menu.onpointerenter = () => this.fetchVideos();
    this.menu.onfocus = () => this.fetchVideos();
    this.replaceChildren(this.menu);
    if (previous?.selectedVideo) this.selectVideo(previous.selectedVideo);
    this.renderMenu(previous?.videos ?? []);
    if (!previous?.videos?.length) this.fetchVideos();
  }

  disconnectedCallback() {
    this.videoElement.removeAttribute("src"); // Otherwise the browser retains the decoder and the video data.
    this.videoElement.load();
    this.latestVideo = null;
  }

  get currentVideo() {
    return this.selectedVideo ?? this.latestVideo;
  }

  // New videos stay buffered while the menu is open or an earlier video is selected.
  get isInUse() {
    return this.isConnected && (this.selectedVideo || (CSS.supports("selector(:open)") && this.menu?.matches(":open")));
  }

  get isFullScreen() {
    return document.fullscreenElement === this.videoElement;
  }

  // Plays the video of the buffered message `pane` in the existing element.
  playInPlace(pane) {
    if (pane === this.playingPane) return;
    this.playingPane = pane;
    pane.content = replaceDataUrl(pane);
    const template = Object.assign(document.createElement("template"), { innerHTML: pane.content });
    const source = template.content.querySelector("video")?.getAttribute("src");
    if (source) this.videoElement.src = source;
  }

  selectVideo(video) {
    this.selectedVideo = video;
    this.videoElement.src = this.currentVideo.address;
    this.fetchVideos(); // A long list is complete only near the selected episode.
  }

  async fetchVideos() {
    const response = await fetch(`${this.listUrl}&near=${this.selectedVideo?.episode ?? -1}`).catch(() => null);
    if (response?.ok) this.renderMenu((await response.json()).videos);
  }

  renderMenu(videos) {
    if (!this.isConnected) return;
    this.videos = videos;
    this.menu.replaceChildren(...[this.latestVideo, ...videos].map((video) => new Option(video.text)));
    this.menu.selectedIndex = 1 + videos.findIndex((video) => video.file === this.selectedVideo?.file);
  }
});

// Poll the server to keep the list of runs up to date.
addEventListener("DOMContentLoaded", async () => {
  if (!findElement("#runs")) return;
  const getCheckedPages = () => [...document.querySelectorAll("input:checked")].map((checkbox) => checkbox.value);
  const updateButton = () => {
    findElement("#compare").disabled = getCheckedPages().length < 2;
  };
  addEventListener("change", updateButton);
  addEventListener("pageshow", () => setTimeout(updateButton)); // Back restores checkboxes without a change event.
  findElement("#compare").onclick = () => {
    location.href = `/compare/${getCheckedPages().map(encodeURIComponent).join("+")}`;
  };
  for (let currentHtml = null; ; await sleep(2000)) {
    const html = await fetch("/").then((response) => response.text(), () => currentHtml);
    if (html === currentHtml) continue;
    const runs = new DOMParser().parseFromString(html, "text/html").querySelector("#runs");
    if (!runs) continue;
    for (const checkbox of runs.querySelectorAll("input")) checkbox.checked = getCheckedPages().includes(checkbox.value);
    if (runs.innerHTML !== findElement("#runs").innerHTML) findElement("#runs").replaceWith(runs);
    updateButton();
    currentHtml = html;
  }
});
