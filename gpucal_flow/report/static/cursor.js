// Reading and zooming the charts, by mouse, touch and keyboard.

const MIN_DRAG_PX = 8;
const MIN_ZOOM_S = 1;
const MAX_MARKS_IN_A_TIP = 6;

// To a screen reader a plot is a slider over time, whose value is what the tooltip says.
function plotBox(key, height) {
  const plot = () => timeline.plots.get(key);
  const timeAt = (event) => plot().frame.time(event.clientX - plot().box.getBoundingClientRect().left);
  const point = (event) => moveCursor({ key, t: timeAt(event), mouse: mouseOf(event) });
  const leave = () => timeline.cursor?.key === key && moveCursor(null);
  return html("div", {
    class: "plot", "data-key": key, style: `height:${height}px`, tabindex: 0, role: "slider", "aria-valuemin": 0, "aria-valuenow": 0,
    "aria-label": `${key}: the arrows move along it, + and - zoom, 0 resets`,
    pointerdown(event) {
      if (event.button !== 0) return;
      timeline.dragFrom = timeAt(event);
      event.currentTarget.setPointerCapture(event.pointerId);
      point(event);
    },
    pointermove: (event) => hasMouseStayed(event) || point(event),
    pointerup(event) {
      const [from, to] = [timeline.dragFrom ?? timeAt(event), timeAt(event)].sort((a, b) => a - b);
      timeline.dragFrom = null;
      if (plot().frame.x(to) - plot().frame.x(from) >= MIN_DRAG_PX) zoomTo([from, to]);
      else drawCursor();
    },
    pointercancel() {  // the finger scrolls the page
      timeline.dragFrom = null;
      leave();
    },
    pointerleave: onMouseElsewhere,
    dblclick: () => zoomTo(null),
    focus: ({ target }) => target.matches(":focus-visible") && moveCursor({ key, t: cursorTime(plot().frame.range) }),
    blur: ({ relatedTarget }) => !relatedTarget?.matches(".plot, .zoom *") && leave(),
    keydown: (event) => onPlotKey(event, key),
  });
}

function mouseOf(event) {
  return event.pointerType === "mouse" ? `${event.clientX},${event.clientY}` : null;
}

// An update may move a chart from under a mouse at rest, and its reader is still reading.
function hasMouseStayed(event) {
  return mouseOf(event) !== null && mouseOf(event) === timeline.cursor?.mouse;
}

// A tap's values stay until the next tap, and the keyboard's until the focus leaves.
function onMouseElsewhere(event) {
  if (timeline.cursor?.mouse && !hasMouseStayed(event)) moveCursor(null);
}

function cursorTime([from, to]) {
  const t = timeline.cursor?.t;
  return t >= from && t <= to ? t : (from + to) / 2;
}

function onPlotKey(event, key) {
  const { frame: { range: [from, to] }, lines, profile } = timeline.plots.get(key);
  const [t, end] = [cursorTime([from, to]), wholeRun(profile)[1]];
  const [step, leap] = [Math.min(lines[0]?.series.step_s ?? Infinity, (to - from) / 10), (to - from) / 10];
  // Past the edge of a zoom, the view follows the cursor.
  const go = (wanted) => {
    timeline.cursor = { key, t: Math.min(Math.max(wanted, 0), end) };
    const beyond = timeline.cursor.t - Math.min(Math.max(timeline.cursor.t, from), to);
    if (beyond) zoomTo([from + beyond, to + beyond]);
    else drawCursor();
  };
  const action = {
    ArrowLeft: () => go(t - (event.shiftKey ? leap : step)),
    ArrowRight: () => go(t + (event.shiftKey ? leap : step)),
    Home: () => go(0),
    End: () => go(end),
    "+": () => zoomBy(0.5),
    "=": () => zoomBy(0.5),
    "-": () => zoomBy(2),
    0: () => zoomTo(null),
    Escape: () => moveCursor(null),
  }[event.key];
  if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  timeline.cursor = { key, t };
  action();
}

function zoomBy(factor) {
  const [from, to] = timeline.zoom ?? wholeRun(shownProfile());
  const t = cursorTime([from, to]);
  zoomTo([t - (t - from) * factor, t + (to - t) * factor]);
}

// The range is widened to the closest zoom, and moved to lie within the run.
function zoomTo(range) {
  const [from, to] = range ?? [0, Infinity];
  const [span, end] = [Math.max(to - from, MIN_ZOOM_S), wholeRun(shownProfile())[1]];
  const start = Math.min(Math.max((from + to - span) / 2, 0), end - span);
  timeline.zoom = span < end * 0.999 ? [start, start + span] : null;
  redraw();
}

function moveCursor(cursor) {
  timeline.cursor = cursor;
  drawCursor();
}

function drawCursor() {
  document.querySelector(".tip")?.remove();
  const plot = timeline.plots.get(timeline.cursor?.key);
  const t = plot && cursorTime(plot.frame.range);
  const [from, to] = [timeline.dragFrom ?? t, t].sort((a, b) => a - b);
  for (const { frame, cursor } of timeline.plots.values()) {
    cursor.setAttribute("x", plot ? frame.x(from) : 0);
    cursor.setAttribute("width", plot ? Math.max(frame.x(to) - frame.x(from), 1) : 0);
    cursor.classList.toggle("selecting", from !== to);
  }
  if (!plot) return;
  const tip = tipOf(t, plot);
  plot.box.after(tip);
  const [x, width] = [plot.frame.x(t), plot.box.clientWidth];
  tip.style.left = `${Math.max(Math.min(x < width / 2 ? x + 14 : x - 14 - tip.offsetWidth, width - tip.offsetWidth), 0)}px`;
  tip.style.top = `${Math.min(plot.box.offsetTop, innerHeight - tip.offsetHeight - 4 - plot.box.parentNode.getBoundingClientRect().top)}px`;
  fill(plot.box, { "aria-valuenow": t.toFixed(1), "aria-valuetext": tip.innerText.replace(/\s*\n\s*/g, ", ") }, []);
}

function tipOf(t, { frame, profile, chart, lines }) {
  const rows = lines.map(({ series, name, colour }) => {
    const i = Math.floor(Math.min(t, profile.duration_s - 1e-6) / series.step_s);
    const [low, mean, high] = [series.min, series.mean, series.max].map((values) => formatNumber(values[i] * chart.scale));
    const read = series.mean[i] !== null && series.mean[i] !== undefined;
    return html("tr", {},
      html("td", {}, html("span", { class: `swatch ${colour}` }), name),
      html("td", {}, read ? `${mean} ${chart.unit}` : "no reading"),
      html("td", { class: "muted" }, read && low !== high && `${low}\u2013${high}`));
  });
  const isNear = (mark) => frame.x(t) > frame.x(mark.t_s) - 6 && frame.x(t) < frame.x(mark.end_s ?? mark.t_s) + 6;
  const marks = [...new Map(profile.report.marks.filter(isNear).map((mark) => [mark.text, mark])).values()].slice(0, MAX_MARKS_IN_A_TIP);
  const within = (profile.report.bands ?? []).filter((band) => band.spans_s.some(([from, to]) => from <= t && t <= to));
  const title = [formatTime(t), ...within.map((band) => band.name)].join(" \u00b7 ");
  return html("div", { class: "tip", "aria-hidden": true },
    html("b", {}, title), html("table", {}, rows), marks.map((mark) => html("div", { class: classOfMark(mark, "event") }, mark.text)));
}
