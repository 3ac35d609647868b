// Lays a history out: all the steps, or the one that the address's fragment names.

const { report: HISTORY, periods: PERIODS } = JSON.parse(document.getElementById("gpucal-data").textContent);

function drawHistory() {
  const step = HISTORY.steps.find((one) => hashOf(one.id) === location.hash);
  const root = document.getElementById("gpucal");
  root.replaceChildren();
  fill(root, {}, step ? stepPage(step) : overview());
  document.title = step ? `${step.title} \u00b7 ${HISTORY.title}` : HISTORY.title;
}

function overview() {
  const [costliest] = HISTORY.steps;
  const [steps, ...others] = HISTORY.tables;
  return [
    header(HISTORY, periodLinks()),
    html("section", { class: "whole", "aria-label": `${HISTORY.all_steps} together` }, tilesOf(HISTORY.tiles)),
    answer(HISTORY, costliest && fixOf(costliest)),
    HISTORY.notes.length > 0 && html("section", { class: "whole" }, HISTORY.notes.map(historyNote)),
    steps && titledTable(steps),
    costliest && html("section", {}, html("h3", {}, linked(costliest.id, costliest.title), ", run by run"), trendsOf(costliest)),
    others.map(titledTable),
    HISTORY.folded.map((one) => fold(one.title, one.title, sectionBody(one))),
  ];
}

function stepPage(step) {
  return [
    header({ ...step, simulated: HISTORY.simulated }, html("a", { class: "aside", href: "#" }, HISTORY.all_steps)),
    answer(step, tilesOf(step.tiles), fixOf(step)),
    trendsOf(step),
    step.amounts && html("section", { class: "gpus" }, sectionBody({ ...step.amounts, code: null })),
  ];
}

function fixOf(step) {
  return [
    step.notes.map(historyNote),
    step.advice && html("div", { class: "note fix" }, html("div", {},
      html("b", {}, "Next time: "), step.advice,
      step.code && html("pre", { tabindex: 0 }, step.code),
      step.saving && html("div", { class: "saving" }, step.saving))),
  ];
}

function historyNote(note) {
  return html("div", { class: "note" }, sign(note.status), html("div", {}, html("b", {}, `${note.title}.`), " ", noteBody(note)));
}

function titledTable(section) {
  const isWorded = section.rows.some((row) => row.at(-1).length > 30);
  return html("section", { class: isWorded ? "gpus worded" : "gpus" }, html("h3", {}, section.title), sectionBody(section));
}

function periodLinks() {
  const links = Object.entries(PERIODS).map(([period, isShown]) => (
    html("a", { href: `?since=${encodeURIComponent(period)}`, "aria-current": isShown ? "page" : null }, period)));
  return links.length > 0 && html("nav", { class: "aside", "aria-label": "Period" }, html("span", { class: "muted" }, "The last"), links);
}

// In Airflow's frame, the theme is Airflow's. Any other page that frames this one is out of reach.
function followTheme() {
  const outer = window.frameElement?.ownerDocument.documentElement;
  if (!outer) return;
  const follow = () => ["light", "dark"].forEach((name) => document.documentElement.classList.toggle(name, outer.classList.contains(name)));
  new MutationObserver(follow).observe(outer, { attributeFilter: ["class"] });
  follow();
}

// A notebook's frame has no address of its own, and following a link there would load the notebook into it.
addEventListener("click", (event) => {
  const target = event.target.closest("a[href^='#']")?.getAttribute("href");
  if (!target || location.protocol !== "about:") return;
  event.preventDefault();
  location.hash = target;
});
addEventListener("hashchange", () => {
  drawHistory();
  scrollTo(0, 0);
  document.querySelector("h1").focus();
});
followTheme();
drawHistory();
