// Lays a payload out. Its words and figures come from the payload's "report".

// Snapshots come at least every 30 s. The rest is allowance for slow storage and for clocks that differ.
const SILENT_AFTER_S = 150;
const STATE_WORDS = new Map([
  ["running", "live"], ["finished", "finished"], ["failed", "failed"], ["interrupted", "stopped reporting"]]);
// The verdict on work that ended badly after its last snapshot.
const ENDINGS = new Map([
  ["failed", { title: "The task failed after its profile was stored.", action: "See the task's log." }],
  ["interrupted", {
    title: "The task stopped reporting: it was killed, or it is stuck.",
    message: "This is its last snapshot. If you saved this page while the task ran, it may only be out of date.",
    action: "See its log and the scheduler's. `gpucal report` gives the likely cause.",
  }]]);

const page = { profile: null, state: null, drawnState: null, width: 0 };

// `state` is for a host that knows better than the snapshot whether the task still runs.
function showProfile(profile, state = null) {
  Object.assign(page, { profile, state });
  redraw();
}

// A run's file also has its tasks' pages, and the address says which is shown.
function shownProfile() {
  return page.profile.pages?.find(({ id }) => hashOf(id) === location.hash) ?? page.profile;
}

function stateOf(profile) {
  const silent = Date.now() - Date.parse(profile.started_at) > (profile.duration_s + SILENT_AFTER_S) * 1000;
  const state = page.state ?? (profile.state === "running" && silent ? "interrupted" : profile.state);
  return STATE_WORDS.has(state) ? state : "finished";
}

// A report that an older release stored does not say whether its headline is its first note's. Of a fault, it is.
function withLeadNote(report) {
  const [first, ...rest] = report.notes ?? [];
  return first ? { ...report, notes: [{ in_headline: first.status === report.status, ...first }, ...rest] } : report;
}

// The one thing that a page decides: work that failed or was killed is never green. A killed task's last snapshot
// could not know, and a report that an older release stored may not say.
function reportOf(profile, state) {
  const report = withLeadNote(profile.report);
  if (!ENDINGS.has(state) || profile.format !== "gpucal.profile") return report;
  const knew = profile.state === state;
  const ending = { ...ENDINGS.get(state), status: "fail", in_headline: true };
  return {
    ...report,
    status: "fail",
    headline: knew ? report.headline : ending.title,
    notes: knew ? report.notes : [ending, ...report.notes],
    facts: report.facts.map((fact) => fact.replace(/^running for /, "last seen at ")),
    tiles: report.tiles.map((tile) => (tile.status === "pass" ? { ...tile, value: "no fault seen", status: null } : tile)),
    next_time: knew ? report.next_time : null,
  };
}

function redraw() {
  if (!page.profile) return;
  const shown = shownProfile();
  page.drawnState = stateOf(shown);
  const report = reportOf(shown, page.drawnState);
  const profile = { ...shown, report };
  const root = document.getElementById("gpucal");
  const plots = new Map();
  // A box has its height while it is still empty, or an update would scroll the reader back up.
  const plot = (title, extra, height, draw) => {
    plots.set(title, (width) => draw({ width, height }));
    return html("figure", { "data-key": `figure of ${title}` }, html("figcaption", {}, html("b", {}, title), extra), plotBox(title, height));
  };
  const charts = (list, kind, height) => html("div", { class: `charts ${kind}` }, list.map((chart) => (
    plot(chart.title, [html("span", { class: "muted" }, chart.unit), hostLegend(chart)], height, (size) => drawChart(size, chart, profile)))));
  const busy = report.lead_charts.find((chart) => chart.metrics[0] === "utilization_pct");
  const folds = foldsAndFocus();

  morph(root, html("div", {},
    shown !== page.profile && html("nav", { class: "back" }, html("a", { href: "#" }, `\u2190 ${page.profile.report.title}`)),
    header(report, html("span", { class: `state ${page.drawnState}` }, STATE_WORDS.get(page.drawnState))),
    firstScreen(profile),
    (report.lead_charts.length > 0 || report.charts.length > 0) && toolbar(report),
    charts(report.lead_charts, "lead", 180),
    busy && plot("Utilisation, side by side", html("span", { class: "muted" }, "stronger is busier; blank is no reading"),
      heatStripHeight(busy, profile), (size) => drawHeatStrip(size, busy, profile)),
    charts(report.charts, "rest", 140),
    sectionsOf(report)));
  reopen(folds);
  // Measure everything first: a width that is asked for after a change lays the page out again.
  page.width = root.clientWidth;
  const boxes = [...root.querySelectorAll(".plot")].map((box) => [box, Math.max(box.clientWidth, 200)]);
  timeline.plots.clear();
  for (const [box, width] of boxes) {
    const drawn = plots.get(box.dataset.key)(width);
    fill(box, { "aria-valuemax": wholeRun(profile)[1] }, [drawn.frame.root]);
    timeline.plots.set(box.dataset.key, { ...drawn, box });
  }
  drawCursor();
  document.title = `${report.title} \u00b7 GPU profile`;
}

// The verdict with its cost and its fix; then the figures and the evidence; then all else, a line each.
function firstScreen({ report, error }) {
  const { notes, stacks = [], idle_lines: lines = [], memory_bar: memory, next_time: advice } = report;
  const hasEvidence = stacks.length + lines.length > 0;
  return answer(report,
    leadNote(notes),
    error && html("p", { class: "error" }, `It ended with ${error}`),
    tilesOf(report.tiles),
    stacksOf(stacks),
    memory && barOf(memory),
    idleLines(lines, stacks.length || memory ? 1 : MAX_ROWS_SHOWN),
    !memory && barOf({ title: report.phases_title ?? "The mean step", parts: report.phases ?? [] }),
    html("div", { class: "others" },
      otherNotes(notes, hasEvidence && notes.length > 2 ? 1 : MAX_NOTES_SHOWN),
      advice && fold("next", [html("b", {}, "Next time: "), advice.sentence], sectionBody(advice.details))));
}

function toolbar(report) {
  const toggle = (index) => {
    if (!timeline.hidden.delete(index)) timeline.hidden.add(index);
    redraw();
  };
  const legend = namedGpus(report).map(({ index, name, colour }) => (
    html("button", { "data-key": `line ${index}`, "aria-pressed": !timeline.hidden.has(index), title: "Show or hide", click: () => toggle(index) },
      html("span", { class: `swatch ${colour}` }), name)));
  const spread = report.outliers && spreadKey(`${report.outliers.length ? "the other" : "all"} GPUs`);
  const regions = (report.bands ?? []).map(({ name }, index) => (
    html("span", { class: "key" }, html("span", { class: regionClass(index) }), name)));
  const zoom = (label, isOn, click) => html("button", { "data-key": label, "aria-disabled": !isOn, click }, label);
  return html("div", { class: "toolbar" },
    html("div", { class: "legend" }, spread, legend, regions),
    html("div", { class: "zoom" },
      html("span", { class: "hint" }, "Drag a chart, or"),
      zoom("Zoom in", true, () => zoomBy(0.5)),
      zoom("Zoom out", timeline.zoom, () => zoomBy(2)),
      zoom("Reset zoom", timeline.zoom, () => zoomTo(null))));
}

function spreadKey(whom) {
  return html("span", { class: "key" }, html("span", { class: "region s7" }), `${whom}: median and range`);
}

function hostLegend(chart) {
  if (chart.spread && chart.scope === "host") return spreadKey("all nodes");
  return chart.names.length > 1 && chart.names.map((name, index) => (
    html("span", { class: "key" }, html("span", { class: `swatch ${seriesClass(index)}` }), name)));
}

function foldsAndFocus() {
  const open = [...document.querySelectorAll("details[open]:not(details:not([open]) *)")].map((one) => one.dataset.key);
  return { open, focus: document.hasFocus() ? document.activeElement.dataset.key : null };
}

// Notes change places as their costs grow, and one that moves is built anew, perhaps inside another fold.
function reopen({ open, focus }) {
  const keyed = (selector, keys) => [...document.querySelectorAll(selector)].filter((one) => keys.includes(one.dataset.key));
  for (let one of keyed("details", open)) for (; one; one = one.parentNode.closest("details")) one.open = true;
  if (document.activeElement === document.body) keyed("[data-key]", [focus])[0]?.focus({ preventScroll: true });
}

// Metaflow loads the card anew when its step ends, so a live card leaves its reader's place for the next one.
function withStorage(use) {
  try {
    return use(sessionStorage, `gpucal ${page.profile.report.title} ${page.profile.started_at}`);
  } catch {
    return null;  // a sandboxed frame has none
  }
}

function savePlace() {
  const { zoom, hidden, cursor } = timeline;
  withStorage((storage, key) => storage.setItem(key, JSON.stringify({ zoom, hidden: [...hidden], cursor, ...foldsAndFocus(), scrollY })));
}

function restorePlace() {
  const saved = withStorage((storage, key) => JSON.parse(storage.getItem(key)));
  if (!saved) return;
  withStorage((storage, key) => storage.removeItem(key));
  Object.assign(timeline, { zoom: saved.zoom, hidden: new Set(saved.hidden), cursor: saved.cursor });
  redraw();
  reopen(saved);
  scrollTo(0, saved.scrollY);
}

function turnPage() {
  if (!page.profile?.pages) return;
  Object.assign(timeline, { zoom: null, hidden: new Set(), cursor: null });
  document.getElementById("gpucal").replaceChildren();
  redraw();
  scrollTo(0, 0);
  document.querySelector("h1").focus();
}

new ResizeObserver(([{ target }]) => target.clientWidth !== page.width && requestAnimationFrame(redraw))
  .observe(document.getElementById("gpucal"));
// A killed task sends nothing more, so the page itself must notice the silence.
setInterval(() => page.profile && stateOf(shownProfile()) !== page.drawnState && redraw(), 10000);
addEventListener("hashchange", turnPage);
addEventListener("pagehide", () => window.METAFLOW_RELOAD_TOKEN && savePlace());
addEventListener("pointerdown", ({ target }) => target.closest(".plot, .zoom") || moveCursor(null));
addEventListener("pointermove", (event) => event.target.closest(".plot") || onMouseElsewhere(event));
window.metaflow_card_update = (profile) => showProfile(profile);
showProfile(JSON.parse(document.getElementById("gpucal-data").textContent));
restorePlace();
