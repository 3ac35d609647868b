// What the code was doing: the lines behind idle time, a hung job's stacks, and where a step's time or a GPU's memory went.

const MAX_ROWS_SHOWN = 3;

function withRestFolded(key, noun, rows, maxShown, list) {
  const later = rows.slice(maxShown);
  return [list(rows.slice(0, maxShown)), later.length > 0 && fold(key, `${later.length} more ${noun}${later.length > 1 ? "s" : ""}`, list(later))];
}

function idleLines(lines, maxShown) {
  const rows = lines.map((line) => html("li", { "data-key": line.place },
    html("code", { class: "place" }, line.place),
    html("span", { class: "source" }, html("code", {}, line.text), " ", html("span", { class: "muted" }, line.about)),
    html("b", {}, line.time),
    html("b", {}, line.cost),
    whenStrip(line.when)));
  return rows.length > 0 && html("div", { class: "idle-lines" },
    html("div", { class: "caption" }, html("h3", {}, "While the GPUs idled, your code was at"), html("span", { class: "muted" }, "when, from start to end")),
    withRestFolded("idle lines", "line", rows, maxShown, (some) => html("ol", {}, some)));
}

function whenStrip(shares) {
  const percent = (part) => Math.round((100 * part) / shares.length);
  const label = `From ${percent(shares.findIndex(Boolean))}% to ${percent(shares.findLastIndex(Boolean) + 1)}% of the run`;
  const bars = shares.map((share, part) => (share ? `M${part},1v${-Math.max(share, 0.15)}h1V1Z` : ""));
  return shares.some(Boolean) && svg("svg", { class: "when", viewBox: `0 0 ${shares.length} 1`, preserveAspectRatio: "none", role: "img", "aria-label": label },
    svg("path", { d: bars.join("") }));
}

function stacksOf(stacks) {
  const rows = stacks.map((group) => fold(`stack ${group.who}`,
    [html("b", { class: group.is_culprit ? "culprit" : null }, group.who, group.is_culprit && " (culprit)"), " ", html("code", {}, group.where)],
    html("pre", { tabindex: 0 }, group.frames.join("\n"))));
  return rows.length > 0 && html("div", { class: "stacks" }, html("h3", {}, "Where it is stuck"), withRestFolded("stacks", "stack", rows, MAX_ROWS_SHOWN, (some) => some));
}

function barOf({ title, parts }) {
  const colour = (index) => seriesClass([1, 0, 4, 2, 7][index % 5]);
  return parts.length > 0 && html("div", { class: "phases" },
    html("div", { class: "stack", role: "img", "aria-label": title },
      parts.map((part, index) => html("span", { class: colour(index), style: `flex-grow:${Number(part.share)}` }))),
    html("span", { class: "muted" }, title),
    parts.map((part, index) => part.share > 0 && html("span", {},
      html("span", { class: `swatch ${colour(index)}` }), `${part.label} `, html("span", { class: "muted" }, part.text))));
}
