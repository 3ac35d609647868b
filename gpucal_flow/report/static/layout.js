// The parts that every page has. Their words and figures come from a payload's "report".

const MAX_NOTES_SHOWN = 3;

function header(report, ...extra) {
  return [
    html("header", {}, html("h1", { tabindex: -1 }, report.title), html("span", { class: "facts" }, report.facts.join(" \u00b7 ")), extra),
    report.simulated && html("p", { class: "simulated" }, report.simulated),
  ];
}

function answer({ status, headline }, ...content) {
  return html("section", { class: `answer ${statusClass(status)}` }, html("h2", {}, sign(status), html("span", {}, headline)), content);
}

// A link only ever leads to a place in this file.
function linked(link, ...content) {
  return link ? html("a", { href: hashOf(link) }, content) : content;
}

// encodeURIComponent refuses half of a surrogate pair, which a name may hold.
function hashOf(id) {
  return `#${encodeURIComponent(id.replace(/\p{Surrogate}/gu, "\ufffd"))}`;
}

// A pathspec wraps between its parts, and "items/s" does not.
function breakable(text) {
  return text.split(/\/(?=\w\w)/).map((part, place) => [place > 0 && ["/", html("wbr")], part]);
}

function tilesOf(tiles) {
  return tiles.length > 0 && html("dl", { class: "tiles" }, tiles.map((tile) => html("div", {},
    html("dt", {}, tile.label),
    html("dd", {}, tile.status && sign(tile.status), linked(tile.link, tile.value)),
    html("dd", { class: "muted" }, breakable(tile.note)))));
}

function fold(key, title, ...content) {
  return html("details", { "data-key": key }, html("summary", { "data-key": `title of ${key}` }, title), content);
}

// Advice has its commands in backticks, for the terminal.
function withCode(action) {
  return action.split(/`([^`]+)`/).map((part, place) => (place % 2 ? html("code", {}, part) : part));
}

function noteBody({ title, key, blame, message, link, action, also = [] }) {
  return [
    blame && html("span", { class: "blame", title: "Whose fault it is" }, blame),
    " ", message, " ", link && linked(link, "Open its report"),
    action && html("div", { class: "action" }, withCode(action)),
    also.length > 0 && fold(`signs of ${key ?? title}`, `${also.length} more ${also.length > 1 ? "signs" : "sign"} of it`,
      html("ul", {}, also.map((one) => html("li", {}, one)))),
  ];
}

// The note that the headline is about, which reads on from it.
function leadNote([note]) {
  return note?.in_headline && html("div", { class: "note verdict" }, html("div", {}, noteBody(note)));
}

// One verdict a screen: beside it, each of the others is a line that opens.
function otherNotes(notes, maxShown = MAX_NOTES_SHOWN) {
  const hasLead = notes[0]?.in_headline;
  const others = notes.map((note, place) => {
    const title = [html("b", {}, note.title), note.cost && html("span", { class: "muted" }, ` \u00b7 ${note.cost}`)];
    const body = noteBody(note);
    if (place === 0) return !hasLead && html("div", { class: "note" }, sign(note.status), html("div", {}, title, ". ", body));
    return fill(fold(`note ${note.key ?? note.title}`, [sign(note.status), " ", title], html("div", {}, body)), { class: "note" }, []);
  });
  const [later, gravest] = [others.slice(maxShown), notes[maxShown]];
  const more = gravest && [sign(gravest.status), ` ${later.length} more: `, gravest.title, later.length > 1 && ", \u2026"];
  return [others.slice(0, maxShown), gravest && fold("notes", more, later)];
}

function sectionBody({ title, columns, rows, code, links = [] }) {
  const cells = rows.map(([first, ...rest], place) => [linked(links[place], first), ...rest]);
  return [rows.length > 0 && table(columns, cells, title), code && html("pre", { tabindex: 0 }, code)];
}

function sectionsOf({ tables, folded }) {
  return [
    tables.map((one) => html("section", { class: "gpus", "data-key": one.title }, sectionBody(one))),
    folded.map((one) => fold(one.title, one.title, sectionBody(one))),
  ];
}
