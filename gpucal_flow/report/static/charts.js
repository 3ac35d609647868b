// The time charts and the heat strip. They share one time range, one cursor and one zoom.

const MARGIN = { left: 48, right: 12, top: 14, bottom: 20 };
const COLOURS = 8;
const HEAT_ROW = 15;

// Kept across live updates, but for `plots`, which has each drawn plot by its key.
const timeline = { zoom: null, hidden: new Set(), cursor: null, dragFrom: null, plots: new Map() };

function seriesClass(index) {
  return `s${index % COLOURS}${index >= COLOURS ? " again" : ""}`;
}

// The GPUs that get a line: all of them, or of a large job the outliers. Grey is then the spread's.
function namedGpus({ gpu_labels: labels, outliers }) {
  return (outliers ?? [...labels.keys()]).map((index, place) => ({ index, name: labels[index], colour: seriesClass(place) }));
}

function linesOf(chart, profile) {
  const lines = chart.scope === "gpu"
    ? namedGpus(profile.report).filter(({ index }) => !timeline.hidden.has(index))
      .map((gpu) => ({ ...gpu, series: profile.devices[gpu.index]?.series[chart.metrics[0]] }))
    : chart.metrics.map((key, index) => ({ name: chart.names[index], colour: seriesClass(index), series: profile.host.series[key] }));
  return [{ name: "Median", colour: "s7 spread", series: chart.spread }, ...lines].filter((line) => line.series);
}

function wholeRun(profile) {
  return [0, Math.max(profile.duration_s, 0.1)];
}

// Unbroken runs of bucket indices in view, with one more on each side so that lines reach the edge.
function runsOf(series, [from, to]) {
  const last = Math.min(Math.ceil(to / series.step_s), series.mean.length - 1);
  const runs = [[]];
  for (let i = Math.max(Math.floor(from / series.step_s) - 1, 0); i <= last; i++) {
    if (series.mean[i] === null) runs.push([]);
    else runs.at(-1).push(i);
  }
  return runs.filter((run) => run.length);
}

function createFrame({ width, height }, profile, left = MARGIN.left) {
  const range = timeline.zoom ?? wholeRun(profile);
  const span = width - left - MARGIN.right;
  const x = (t) => left + ((t - range[0]) / (range[1] - range[0])) * span;
  const time = (px) => range[0] + (Math.min(Math.max(px - left, 0), span) / span) * (range[1] - range[0]);
  const bottom = height - MARGIN.bottom;
  // A nested svg clips what a zoom pushes outside the axes.
  const area = svg("svg", { x: left, width: span, height, viewBox: `${left} 0 ${span} ${height}` });
  const ticks = timeTicks(...range, span).map(([t, label]) => {
    const half = textWidth(label) / 2;
    return svg("text", { class: "tick", x: Math.min(Math.max(x(t), half), width - half), y: height - 5, "text-anchor": "middle" }, label);
  });
  const root = svg("svg", { width, height, role: "img" }, ticks);
  return { root, area, range, x, time, left, right: width - MARGIN.right, bottom };
}

function drawChart(size, chart, profile) {
  const frame = createFrame(size, profile);
  const lines = linesOf(chart, profile).map((line) => ({ ...line, runs: runsOf(line.series, frame.range) }));
  const peak = Math.max(0, ...lines.map(({ series, runs }) => Math.max(0, ...runs.flat().map((i) => series.max[i]))));
  // A limit far above the data would flatten it. GPU memory is always shown against capacity.
  const limit = chart.limit && (chart.scope === "gpu" || peak > chart.limit.value / 4) ? chart.limit.value : 0;
  const top = chart.top ?? (Math.max(peak * 1.08, limit * 1.02) * chart.scale || 1);
  const y = (value) => frame.bottom - ((value * chart.scale) / top) * (frame.bottom - MARGIN.top);

  for (const value of multiples(roundStep(top / 4), 0, top)) {
    const level = y(value / chart.scale);
    frame.root.append(
      svg("line", { class: "rule", x1: frame.left, x2: frame.right, y1: level, y2: level }),
      svg("text", { x: frame.left - 6, y: level + 4, "text-anchor": "end" }, formatTick(value)));
  }
  const drawn = lines.map((line) => pathsOf(line, frame, y, profile.duration_s));
  frame.area.append(svg("g", { class: "bands" }, drawn.map((one) => one.band)), ...drawn.map((one) => one.mean));
  if (chart.limit) {
    const words = `${chart.limit.label} ${formatNumber(chart.limit.value * chart.scale)} ${chart.unit}`;
    frame.root.append(svg("text", { x: frame.right, y: limit ? y(limit) - 4 : 10, "text-anchor": "end" }, words));
    if (limit) frame.root.append(svg("line", { class: "limit", x1: frame.left, x2: frame.right, y1: y(limit), y2: y(limit) }));
  }
  return finish(frame, profile, chart, lines);
}

function pathsOf({ series, runs, colour }, frame, y, duration) {
  const point = (t, value) => `${frame.x(Math.min(t * series.step_s, duration)).toFixed(1)},${y(value).toFixed(1)}`;
  // Through the buckets' middles, and out to the edges of the run, so that a lone reading still shows.
  const along = (run, values) => [
    point(run[0], values[run[0]]),
    ...run.map((i) => point(i + 0.5, values[i])),
    point(run.at(-1) + 1, values[run.at(-1)]),
  ];
  const band = runs.map((run) => `M${along(run, series.max).join("L")}L${along(run, series.min).reverse().join("L")}Z`);
  const mean = runs.map((run) => `M${along(run, series.mean).join("L")}`);
  return {
    band: svg("path", { class: `band ${colour}`, d: band.join("") }),
    mean: svg("path", { class: `line ${colour}`, d: mean.join("") }),
  };
}

function heatStripHeight(chart, profile) {
  return MARGIN.top + linesOf(chart, profile).length * HEAT_ROW + MARGIN.bottom;
}

function drawHeatStrip(size, chart, profile) {
  const lines = linesOf(chart, profile);
  const names = lines.map(({ name }) => fitted(name, 0.35 * size.width));
  const left = Math.max(MARGIN.left, ...names.map((name) => textWidth(name) + 10));
  const frame = createFrame(size, profile, left);
  lines.forEach(({ series }, row) => {
    const top = MARGIN.top + row * HEAT_ROW;
    const shades = new Map();
    for (const i of runsOf(series, frame.range).flat()) {
      const [from, to] = [i, i + 1].map((edge) => frame.x(Math.min(edge * series.step_s, profile.duration_s)).toFixed(1));
      const shade = Math.round(series.mean[i] / 5);
      shades.set(shade, `${shades.get(shade) ?? ""}M${from},${top}H${to}v${HEAT_ROW - 2}H${from}Z`);
    }
    for (const [shade, d] of shades) frame.area.append(svg("path", { class: "heat", d, opacity: 0.1 + shade * 0.045 }));
    frame.root.append(svg("text", { x: left - 6, y: top + 11, "text-anchor": "end" }, names[row]));
  });
  return finish(frame, profile, chart, lines);
}

// A page stored by an earlier release has no `is_fault`.
function classOfMark(mark, name) {
  return mark.is_fault === false ? `${name} harmless` : name;
}

function finish(frame, profile, chart, lines) {
  const upright = { y: MARGIN.top, height: frame.bottom - MARGIN.top };
  frame.area.prepend(...bandsOf(profile, frame, upright));
  for (const mark of profile.report.marks) {
    const at = frame.x(mark.t_s);
    const width = Math.max(frame.x(mark.end_s ?? mark.t_s) - at, 1);
    frame.area.append(
      svg("rect", { class: classOfMark(mark, width > 2 ? "mark long" : "mark"), x: at, width, ...upright }),
      svg("path", { class: classOfMark(mark, "flag"), d: `M${at - 4},${MARGIN.top - 7}h9l-4.5,7Z` }));
  }
  const cursor = svg("rect", { class: "cursor", width: 0, ...upright });
  frame.area.append(cursor);
  frame.root.append(frame.area);
  frame.root.setAttribute("aria-label", `${chart.title} over time`);
  return { frame, cursor, profile, chart, lines };
}

// Not from the first colour, which is a lone GPU's. The toolbar has the key.
function regionClass(index) {
  return `region s${(index + 1) % COLOURS}`;
}

function bandsOf(profile, frame, upright) {
  const clamp = (t) => Math.min(Math.max(frame.x(t), frame.left), frame.right);
  return (profile.report.bands ?? []).flatMap(({ spans_s: spans }, index) => spans
    .map(([from, to]) => ({ x: clamp(from), width: clamp(to) - clamp(from) }))
    .filter((box) => box.width > 0)
    .map((box) => svg("rect", { class: regionClass(index), x: box.x, width: Math.max(box.width, 2), ...upright })));
}
