// Lays a bench out, with bus bandwidth against message size. Every word and figure comes from the payload.

const PLOT = { height: 230, left: 52, right: 28, top: 12, bottom: 22, labelWidth: 64 };

function drawPlot(box, plot) {
  const width = Math.max(box.clientWidth, 200);
  const points = plot.curves.flatMap((curve) => curve.points);
  const sizes = [...new Map(points.map((point) => [point.size_bytes, point.size]))].sort((a, b) => a[0] - b[0]);
  const [from, to] = [sizes[0], sizes.at(-1)].map(([bytes]) => Math.log2(bytes));
  const [right, bottom] = [width - PLOT.right, PLOT.height - PLOT.bottom];
  const top = Math.max(...points.map((point) => point.highest)) * 1.08;
  const x = (bytes) => PLOT.left + (to > from ? (Math.log2(bytes) - from) / (to - from) : 0.5) * (right - PLOT.left);
  const y = (value) => bottom - (value / top) * (bottom - PLOT.top);

  const rules = multiples(roundStep(top / 4), 0, top).map((value) => [
    svg("line", { class: "rule", x1: PLOT.left, x2: right, y1: y(value), y2: y(value) }),
    svg("text", { x: PLOT.left - 6, y: y(value) + 4, "text-anchor": "end" }, formatTick(value))]);
  let free = Infinity;
  const ticks = sizes.reverse().map(([bytes, words]) => {
    if (x(bytes) > free) return null;
    free = x(bytes) - PLOT.labelWidth;
    return svg("text", { x: x(bytes), y: PLOT.height - 5, "text-anchor": "middle" }, words);
  });
  const curves = plot.curves.map((curve, index) => {
    const along = (key) => curve.points.map((point) => `${x(point.size_bytes).toFixed(1)},${y(point[key]).toFixed(1)}`);
    const tip = (p) => `${curve.name}, ${p.size}: ${p.median.toPrecision(4)} GB/s (slowest ${p.lowest.toPrecision(4)})`;
    return svg("g", { class: `s${index % 8}` },
      svg("path", { class: "band bands", d: `M${[...along("highest"), ...along("lowest").reverse()].join("L")}Z` }),
      svg("path", { class: "line", d: `M${along("median").join("L")}` }),
      curve.points.map((p) => svg("circle", { class: "band", cx: x(p.size_bytes), cy: y(p.median), r: 3.5 }, svg("title", {}, tip(p)))));
  });
  box.replaceChildren(svg("svg", { width, height: PLOT.height, role: "img", "aria-label": plot.title }, rules, ticks, curves));
}

function figureOf(plot) {
  const box = html("div", { class: "plot" });
  let drawnWidth = 0;
  new ResizeObserver(() => {
    if (box.clientWidth !== drawnWidth) requestAnimationFrame(() => drawPlot(box, plot));
    drawnWidth = box.clientWidth;
  }).observe(box);
  const keys = plot.curves.map((curve, index) => html("span", { class: "key" }, html("span", { class: `swatch s${index % 8}` }), curve.name));
  return html("figure", {}, html("figcaption", {}, html("b", {}, plot.title), html("span", { class: "muted" }, "busbw, GB/s"), keys), box);
}

function showBench({ report, plots }) {
  document.title = "GPU bench";
  fill(document.getElementById("gpucal"), {}, [
    header(report),
    answer(report, leadNote(report.notes), tilesOf(report.tiles), html("div", { class: "others" }, otherNotes(report.notes))),
    plots.length > 0 && html("p", { class: "muted" }, "A line is the median group. Its band runs from the slowest to the fastest."),
    html("div", { class: "charts lead" }, plots.map(figureOf)),
    sectionsOf(report),
  ]);
}

showBench(JSON.parse(document.getElementById("gpucal-data").textContent));
