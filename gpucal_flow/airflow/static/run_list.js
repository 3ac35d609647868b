// A run's tries as a table that sorts, under their totals. The words and figures are the server's.

const order = { column: null, isDescending: false };
const GRAVITY = ["pass", "info", "unknown", "warn", "fail"];

function runList(list, redrawList) {
  const sortValues = new Map([
    ["Task", (row) => row.task_id],
    ["Verdict", (row) => GRAVITY.indexOf(row.status)],
    ["Try", (row) => row.try_number],
    ["State", (row) => row.state],
    ...list.columns.map((column) => [column, (row) => row.cells[column]?.value]),
  ]);
  const heading = (column) => {
    const control = html("button", { title: "Sort" }, column);
    control.addEventListener("click", () => {
      // Figures start with the largest, and names with A.
      const isFigure = list.rows.some((row) => typeof sortValues.get(column)(row) === "number");
      Object.assign(order, { isDescending: order.column === column ? !order.isDescending : isFigure, column });
      redrawList();
      document.querySelector("th[aria-sort] button").focus();
    });
    const direction = order.isDescending ? "descending" : "ascending";
    return html("th", { "aria-sort": order.column === column ? direction : null }, control);
  };
  const rows = order.column ? sortedRows(list.rows, sortValues.get(order.column)) : list.rows;
  return html("section", { class: "run-list" },
    list.notes.map((note) => html("p", { class: "simulated" }, note)),
    list.tiles.length > 0 && html("dl", { class: "tiles" }, list.tiles.map((tile) => html("div", {},
      html("dt", {}, tile.label), html("dd", {}, tile.value), html("dd", { class: "muted" }, tile.note)))),
    html("div", { class: "scroll" }, html("table", {},
      html("thead", {}, html("tr", {}, [...sortValues.keys()].map(heading))),
      html("tbody", {}, rows.map((row) => listRow(row, list.columns))))));
}

// What is unknown comes last, in either direction.
function sortedRows(rows, valueOf) {
  const known = rows.filter((row) => (valueOf(row) ?? null) !== null);
  const compare = (a, b) => (typeof a === "number" ? a - b : a.localeCompare(b, undefined, { numeric: true }));
  known.sort((a, b) => compare(valueOf(a), valueOf(b)) * (order.isDescending ? -1 : 1));
  return [...known, ...rows.filter((row) => (valueOf(row) ?? null) === null)];
}

function listRow(row, columns) {
  const cell = (text, note) => html("td", {},
    html("div", { title: typeof text === "string" ? text : null }, text), note && html("div", { class: "muted", title: note }, note));
  return html("tr", {},
    cell(linkToTry(row), row.headline),
    cell(sign(row.status)),
    cell(row.try_number),
    cell(row.state?.replaceAll("_", " ")),
    columns.map((column) => cell(row.cells[column]?.text ?? "\u2013", row.cells[column]?.note)));
}

// Outside Airflow's frame, the reader's role may have no plugin tabs to go to.
function linkToTry({ task_id: task, map_index: map, map_name: name, try_number: tryNumber }) {
  const text = map >= 0 ? `${task} [${name ?? map}]` : task;
  const query = new URLSearchParams({ dag: place.dag, run: place.run, task, map, try_number: tryNumber });
  if (parent === window) return html("a", { href: `tab?${query}` }, text);
  const path = `../dags/${segment(place.dag)}/runs/${segment(place.run)}/tasks/${segment(task)}`;
  const link = html("a", { href: `${path}${map >= 0 ? `/mapped/${map}` : ""}/plugin/gpu?try_number=${tryNumber}` }, text);
  link.addEventListener("click", (event) => {
    event.preventDefault();  // the frame's sandbox ignores target="_top", but it lets us click a link of the UI's
    Object.assign(parent.document.createElement("a"), { href: link.href }).click();
  });
  return link;
}
