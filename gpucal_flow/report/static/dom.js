// Elements are only ever built here, and strings only ever become text nodes or attribute values:
// nothing that a task wrote can become markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value !== null && value !== undefined) element.setAttribute(name, value);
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

// Makes an element's children look like those of `fresh`, and keeps each node that it can. So an update leaves alone
// the focus, a selection, a scrolled table and an open fold. A kept node keeps its listeners: they may depend on its
// data-key, and on nothing else of one drawing.
function morph(element, fresh) {
  const identity = (node) => `${node.nodeName} ${node.dataset?.key ?? node.classList?.[0]}`;
  const unused = [...element.childNodes];
  for (const wanted of [...fresh.childNodes]) {
    const place = unused.findIndex((node) => identity(node) === identity(wanted));
    if (place < 0) {
      element.insertBefore(wanted, unused[0] ?? null);
      continue;
    }
    unused.splice(0, place).forEach((node) => node.remove());
    const kept = unused.shift();
    if (kept instanceof Element) {
      copyAttributes(kept, wanted);
      morph(kept, wanted);
    } else if (kept.data !== wanted.data) {
      kept.data = wanted.data;
    }
  }
  unused.forEach((node) => node.remove());
}

function copyAttributes(element, fresh) {
  for (const name of new Set([...element.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === element.getAttribute(name)) continue;
    if (value === null) element.removeAttribute(name);
    else element.setAttribute(name, value);
  }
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

// It can take the focus so that a keyboard can scroll it.
function table(columns, rows, title = "Table") {
  const line = (tag, cells) => html("tr", {}, cells.map((cell) => html(cell === "" ? "td" : tag, {}, cell)));
  const head = columns.length > 0 && html("thead", {}, line("th", columns));
  return html("div", { class: "scroll", tabindex: 0, role: "group", "aria-label": title },
    html("table", {}, head, html("tbody", {}, rows.map((row) => line("td", row)))));
}
