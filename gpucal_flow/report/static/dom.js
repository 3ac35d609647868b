// Elements are only ever built here, and strings only ever become text nodes or attribute values:
// nothing that a task wrote can become markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== null && value !== undefined) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

function html(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

// A shape as well as a colour, so that a status does not depend on telling red from green.
const STATUS_SIGNS = new Map([["pass", "\u2713"], ["info", "i"], ["unknown", "?"], ["warn", "!"], ["fail", "\u2715"]]);

function statusClass(status) {
  return STATUS_SIGNS.has(status) ? status : "unknown";
}

function sign(status) {
  const known = statusClass(status);
  return html("span", { class: `sign ${known}`, role: "img", "aria-label": known }, STATUS_SIGNS.get(known));
}

function table(columns, rows) {
  const line = (tag, cells) => html("tr", {}, cells.map((cell) => html(tag, {}, cell)));
  const head = columns.length > 0 && html("thead", {}, line("th", columns));
  return html("div", { class: "scroll" }, html("table", {}, head, html("tbody", {}, rows.map((row) => line("td", row)))));
}
