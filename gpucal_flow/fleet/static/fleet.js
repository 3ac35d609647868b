// Lays a fleet's report out. It needs only dom.js and layout.js, and shares Airflow's tab with the profile's script.

const FLEET_FORMAT = "gpucal.fleet-view";
const FINDINGS_SHOWN = 6;
// A node this much worse than the median gets the strongest shade. Healthy ones spread by 5%.
const FULL_SHADE_PCT = 25;

function showFleet({ report }) {
  const later = report.troubles.slice(FINDINGS_SHOWN);
  const root = document.getElementById("gpucal");
  root.replaceChildren();
  fill(root, {}, [
    header(report),
    answer(report,
      report.exclude && [html("h3", {}, "The hosts, for srun --exclude"), html("pre", { class: "exclude", tabindex: 0 }, report.exclude)],
      tilesOf(report.tiles),
      report.troubles.slice(0, FINDINGS_SHOWN).map(findingOf),
      later.length > 0 && fold("notes", `${later.length} more`, later.map(findingOf))),
    report.cells.length > 0 && heatMap(report),
    sectionsOf({ tables: [], folded: report.tables }),
  ]);
  document.title = report.title;
}

function findingOf({ nodes, note }) {
  return html("div", { class: "note" }, sign(note.status), html("div", {},
    nodes && html("code", { class: "nodes" }, nodes),
    html("b", {}, `${note.title}.`),
    " ", noteBody(note)));
}

function heatMap({ cells, layers }) {
  const size = cells.length <= 48 ? "few" : cells.length <= 2000 ? "many" : "most";
  const grid = html("div", { class: `node-map ${size}`, tabindex: 0, role: "group", "aria-label": "Nodes: the arrows move among them" });
  const reading = html("p", { class: "reading muted", "aria-live": "polite" }, "Point at a node, or use the arrow keys.");
  const legend = html("span", { class: "muted" });
  const choice = html("select", { "aria-label": "Colour by" },
    ["Status", ...layers.map((layer) => layer.title)].map((title) => html("option", {}, title)));
  const chosen = () => layers[choice.selectedIndex - 1];

  const paint = () => {
    const layer = chosen();
    legend.textContent = layer
      ? "each node's worst GPU; stronger is further behind its model's median; blank is no figure"
      : "one cell a node, in order of name";
    grid.replaceChildren();
    cells.forEach((cell, index) => grid.append(cellOf(cell, index, layer, size === "few")));
  };
  choice.addEventListener("change", paint);
  let current = -1;
  const read = (index) => {
    if (!cells[index]) return;
    grid.children[current]?.classList.remove("current");
    grid.children[current = index].classList.add("current");
    const [cell, layer] = [cells[index], chosen()];
    const value = layer?.values[index] ?? null;
    reading.replaceChildren(sign(cell.status), " ", html("b", {}, cell.name), " ",
      value === null ? "" : `${value.toLocaleString("en-US", { maximumSignificantDigits: 4 })} ${layer.unit}. `, cell.about);
  };
  grid.addEventListener("pointerover", ({ target }) => read(Number(target.dataset.index)));
  grid.addEventListener("keydown", (event) => {
    const wanted = { ArrowLeft: current - 1, ArrowRight: current + 1, Home: 0, End: cells.length - 1 }[event.key];
    if (wanted === undefined) return;
    event.preventDefault();
    read(wanted);
  });
  paint();
  return html("figure", { class: "fleet" },
    html("figcaption", {}, html("b", {}, "Nodes"), layers.length > 0 && choice, legend), reading, grid);
}

function cellOf(cell, index, layer, isNamed) {
  const status = statusClass(cell.status);
  const worse = layer?.worse_pct[index] ?? null;
  const kind = !layer ? status : worse === null ? "blank" : "shaded";
  const element = html("span", { class: kind, "data-index": index },
    !layer && (isNamed || status !== "pass") && STATUS_SIGNS.get(status), isNamed && ` ${cell.name}`);
  if (worse !== null) element.style.setProperty("--shade", `${8 + 72 * Math.min(Math.max(worse / FULL_SHADE_PCT, 0), 1)}%`);
  return element;
}

{
  // A page downloaded from Airflow's tab also has the profile's script, which must find no data of its own.
  const data = JSON.parse((document.getElementById("gpucal-fleet") ?? document.getElementById("gpucal-data")).textContent);
  if (data?.format === FLEET_FORMAT) showFleet(data);
}
