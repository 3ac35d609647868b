// One figure of a step, run by run. The pointer or the arrow keys choose a run, on all of the step's charts at once.

const TREND = { height: 132, left: 44, right: 10, top: 10, bottom: 20 };

function trendsOf(step) {
  const charts = step.charts.map((chart) => trendOf(chart, step.runs, (place) => charts.forEach((one) => one.choose(place))));
  return html("div", { class: "trends" }, charts.map((one) => one.figure));
}

function trendOf(chart, runs, chooseAll) {
  const peak = Math.max(0, ...chart.values.filter((value) => value !== null));
  const top = chart.unit === "%" ? 100 : peak * 1.1 || 1;
  const bottom = TREND.height - TREND.bottom;
  const y = (value) => (bottom - (value / top) * (bottom - TREND.top)).toFixed(1);
  // Across, in shares of the width: the chart then needs no redrawing when the page is resized.
  const share = (place) => ((place + 0.5) / runs.length) * 100;
  const x = (place) => `${share(place).toFixed(2)}%`;
  const amount = (value) => (chart.unit === "$" ? `$${formatNumber(value)}` : `${formatNumber(value)} ${chart.unit}`);
  const levels = multiples(roundStep(top / 3), 0, top);
  const known = runs.map((_, place) => place).filter((place) => chart.values[place] !== null);
  const finished = known.filter((place) => runs[place].state === "finished");
  const cursor = svg("line", { class: "chosen", y1: TREND.top, y2: bottom, visibility: "hidden" });
  const reading = html("span", { class: "muted reading-of-run", "aria-live": "polite" });
  const edge = chart.changed_at === null ? null : x(chart.changed_at - 0.5);
  const area = svg("svg", { class: "area", height: TREND.height, "aria-hidden": true },
    levels.map((value) => svg("line", { class: "rule", x1: 0, x2: "100%", y1: y(value), y2: y(value) })),
    edge && svg("line", { class: "changed", x1: edge, x2: edge, y1: TREND.top, y2: bottom }),
    finished.slice(1).map((place, i) => svg("line", {
      class: "line s0", x1: x(finished[i]), y1: y(chart.values[finished[i]]), x2: x(place), y2: y(chart.values[place]) })),
    known.map((place) => (runs[place].state === "failed"
      ? svg("text", { class: "failed-run", x: x(place), y: y(chart.values[place]), dy: 4, "text-anchor": "middle" }, "\u2715")
      : svg("circle", { class: `dot ${runs[place].state}`, cx: x(place), cy: y(chart.values[place]), r: runs.length > 40 ? 1.6 : 2.8 }))),
    cursor,
    svg("text", { x: 0, y: TREND.height - 4 }, runs[0].when),
    runs.at(-1).when !== runs[0].when && svg("text", { x: "100%", y: TREND.height - 4, "text-anchor": "end" }, runs.at(-1).when));
  const axis = svg("svg", { width: TREND.left, height: TREND.height, "aria-hidden": true },
    levels.map((value) => svg("text", { x: TREND.left - 6, y: y(value), dy: 4, "text-anchor": "end" }, formatNumber(value))));

  let chosen = null;
  const choose = (place) => {
    chosen = place;
    const [run, value] = [runs[place], chart.values[place]];
    const state = run && run.state !== "finished" ? ` (${run.state})` : "";
    reading.textContent = run ? `Run ${run.name}${state}, ${run.when}: ${value === null ? "unknown" : amount(value)}` : chart.change ?? "";
    fill(cursor, run ? { x1: x(place), x2: x(place), visibility: "visible" } : { visibility: "hidden" }, []);
  };
  const within = (place) => Math.min(Math.max(place, 0), runs.length - 1);
  const pointed = ({ clientX }) => {
    const { left, width } = area.getBoundingClientRect();
    chooseAll(within(Math.floor(((clientX - left) / width) * runs.length)));
  };
  const keydown = (event) => {
    const from = chosen ?? runs.length;
    const to = { ArrowLeft: from - 1, ArrowRight: from + 1, Home: 0, End: runs.length - 1 }[event.key];
    if (to === undefined) return;
    event.preventDefault();
    chooseAll(within(to));
  };
  const plot = html("div", {
    class: "trend", tabindex: 0, role: "group", "aria-label": `${chart.title} by run. The arrow keys choose a run.`,
    pointermove: pointed, pointerdown: pointed, keydown, blur: () => chooseAll(null),
    pointerleave: (event) => event.pointerType === "mouse" && chooseAll(null),
  }, axis, area);
  choose(null);
  const caption = html("figcaption", {}, html("b", {}, chart.title), html("span", { class: "muted" }, chart.unit));
  return { choose, figure: html("figure", {}, caption, plot, reading) };
}
