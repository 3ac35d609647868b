// Axis ticks and the wording of numbers.

const TIME_STEPS_S = [0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 14400, 21600, 43200];
const DAY_S = 86400;
const MIN_TICK_PX = 64;

function roundStep(minStep) {
  const power = 10 ** Math.floor(Math.log10(minStep));
  return [1, 2, 2.5, 5, 10].map((factor) => factor * power).find((step) => step >= minStep * 0.999);
}

function multiples(step, from, to) {
  const first = Math.ceil(from / step - 1e-9);
  const count = Math.min(Math.floor(to / step + 1e-9) - first + 1, 50);
  return Array.from({ length: count > 0 ? count : 0 }, (_, i) => (first + i) * step);
}

// [time, label] pairs: the finest round step whose labels have room. A range with under two of them has its ends named.
function timeTicks(from, to, widthPx) {
  const labelled = (times) => times.map((t) => [t, formatTime(t)]);
  const steps = [...TIME_STEPS_S, DAY_S * Math.ceil(((to - from) * MIN_TICK_PX) / widthPx / DAY_S)];
  for (const step of steps) {
    const roomPx = (step / (to - from)) * widthPx;
    if (roomPx < MIN_TICK_PX - 1) continue;
    const ticks = labelled(multiples(step, from, to));
    if (ticks.length < 2) break;
    if (ticks.every(([, label]) => 1.5 * textWidth(label) <= roomPx)) return ticks;
  }
  return labelled([from, to]);
}

// A canvas measures the charts' type without laying the page out.
const RULER = Object.assign(document.createElement("canvas").getContext("2d"), { font: `11px ${getComputedStyle(document.body).fontFamily}` });

function textWidth(text) {
  return RULER.measureText(text).width;
}

// A long name loses its middle: runs differ at the start, and GPUs and tasks at the end.
function fitted(name, roomPx) {
  const letters = [...name];
  let [shown, kept] = [name, Math.min(letters.length, 200)];
  while (textWidth(shown) > roomPx && --kept > 1) {
    const head = Math.floor(kept * 0.45);
    shown = `${letters.slice(0, head).join("")}\u2026${letters.slice(head - kept).join("")}`;
  }
  return shown;
}

// Every unit that is not zero, as in "1h 30m" and "2d 5.5s", so that times a tenth of a second apart differ.
function formatTime(seconds) {
  let tenths = Math.round(seconds * 10);
  const words = [];
  for (const [size, unit] of [[DAY_S * 10, "d"], [36000, "h"], [600, "m"]]) {
    if (tenths >= size) words.push(Math.floor(tenths / size) + unit);
    tenths %= size;
  }
  if (tenths || !words.length) words.push(`${tenths / 10}s`);
  return words.join(" ");
}

// A value axis's label keeps all its digits, or 0.0002 and 0.0004 would both be "0".
function formatTick(value) {
  return value >= 1000 ? formatNumber(value) : String(Number(value.toPrecision(4)));
}

// Not toLocaleString: loading the locale's data takes as long as drawing the lines.
function formatNumber(value) {
  if (value >= 100) return String(Math.round(value)).replace(/\B(?=(\d{3})+$)/g, ",");
  const scale = value >= 1 ? 10 : 1000;
  return String(Math.round(value * scale) / scale);
}
