// The GPU tab: one try's report, a fleet's, or the list of a run's tries.

const POLL_MS = 3000;
const LIST_POLL_MS = 10000;
// Once all has ended, only the reader can change anything, by clearing a task. So a click brings this long of polling.
const AWAKE_MS = 10000;
const PAUSE_WORDS = new Map([
  ["deferred", "deferred"], ["awaiting_input", "awaiting input"], ["up_for_reschedule", "rescheduled"],
  ["scheduled", "resuming"], ["queued", "resuming"], ["running", "still running"]]);
// Beside the states of a profile, the page's header shows these.
const OTHER_WORDS = [["skipped", "skipped"], ["overruled", "success, says Airflow"], ["unconfirmed", "not updating"]];
[...PAUSE_WORDS.values()].forEach((word) => STATE_WORDS.set(word, word));
OTHER_WORDS.forEach(([state, word]) => STATE_WORDS.set(state, word));

const root = document.getElementById("gpucal");
const bar = html("nav", { class: "bar" });
const outage = html("p", { class: "outage", role: "alert", hidden: "" });
const tab = { chosenTry: null, askedTry: null, shown: null, barKey: null, timer: null, turn: 0, awakeUntil: 0, heardAt: null };
root.before(outage, bar);

// Drawing only what has changed leaves the reader's cursor, selection and open menus alone.
function showOnce(key, draw) {
  if (key !== tab.shown) draw();
  tab.shown = key;
}

function showMessage(title, ...body) {
  showOnce(title, () => {
    page.profile = null;
    root.replaceChildren(html("section", { class: "answer unknown empty" }, html("h2", {}, title), body));
  });
}

function showEmpty(title) {
  showMessage(title,
    html("p", {}, "To get one, do any of these:"),
    html("ul", {},
      html("li", {}, "Decorate the function with ", html("code", {}, "@task.gpu_profile"), "."),
      html("li", {}, "Run the work through ", html("code", {}, "GpuCheckOperator"), "."),
      html("li", {}, "List the task's queue, pool or DAG tag in the ", html("code", {}, "[gpucal]"), " config section."),
      html("li", {}, "For a pod, use ", html("code", {}, "GpuPodOperator"), " or ", html("code", {}, "@task.gpu_pod"), "."),
      html("li", {}, "In a container or an SSH command, use ", html("code", {}, "gpucal run --xcom"), ".")));
}

// Each of these returns how to draw what it fetched, so that a late answer can be dropped, and when to ask again.
async function fetchTask() {
  const index = /^\d+$/.test(place.map) ? `/${place.map}` : "";
  const instance = await get(`${RUN_API}/taskInstances/${segment(place.task)}${index}`);
  if (!instance) return fetchList();  // a mapped task as a whole
  if (instance.operator === "GpuFleetRollUp") return fetchFleet(instance);
  const tryNumber = tryToShow(instance);
  const airflowState = await airflowStateOf(instance, tryNumber);
  const profile = await profileOf(instance, tryNumber, airflowState);
  const draw = () => {
    showBar(instance, tryNumber, profile);
    if (profile) showTry(profile, tryNumber, airflowState);
    else showNoProfile(instance, tryNumber, airflowState);
  };
  return { draw, waitMs: FINAL_STATES.has(instance.state) ? null : POLL_MS };
}

// Airflow's own pages keep the try in their address, which they change without reloading the frame.
function tryToShow(instance) {
  const asked = Number(place.try_number ?? new URLSearchParams(parent.location.search).get("try_number"));
  if (asked !== tab.askedTry) Object.assign(tab, { askedTry: asked, chosenTry: asked });
  const exists = Number.isInteger(tab.chosenTry) && tab.chosenTry >= 1 && tab.chosenTry <= instance.try_number;
  return exists ? tab.chosenTry : instance.try_number;
}

function showTry(profile, tryNumber, airflowState) {
  const state = stateFor(profile, airflowState);
  // A refused check knows why its task failed, and says so better than the page would.
  const knew = state === "failed" && profile.state === "finished" && profile.report.status === "fail";
  const drawn = knew ? { ...profile, state } : { ...profile, report: reportOf(profile, profile.state) };
  showOnce([tryNumber, profile.duration_s, profile.state, state].join(), () => showProfile(drawn, state));
}

// Airflow knows better than a profile does. A killed task leaves "running" behind, and a deferred one "finished".
function stateFor(profile, airflowState) {
  const stored = profile.state ?? "finished";
  if (!hasEnded(airflowState)) {
    if (stored === "running" && (airflowState === "running" || isFresh(profile))) return null;
    return ENDINGS.has(stored) ? stored : PAUSE_WORDS.get(airflowState) ?? null;
  }
  if (stored === "running") return "interrupted";
  if (FAILED_STATES.has(airflowState)) return stored === "interrupted" ? stored : "failed";
  if (ENDINGS.has(stored)) return airflowState === "success" ? "overruled" : stored;
  return airflowState === "skipped" ? "skipped" : "finished";
}

function isFresh(profile) {
  return Date.now() - Date.parse(profile.started_at) < (profile.duration_s + SILENT_AFTER_S) * 1000;
}

function showNoProfile(instance, tryNumber, airflowState) {
  if (tryNumber < instance.try_number) {
    showMessage(`Try ${tryNumber} has no GPU profile.`,
      html("p", {}, "It was not profiled, or it ended before its first snapshot, or its profile has expired."));
  } else if (hasEnded(airflowState) || airflowState === "running") {
    showEmpty(airflowState === "running" ? "No GPU profile so far." : "This task has no GPU profile.");
  } else {
    showMessage(`${tryNumber > 1 ? `Try ${tryNumber}` : "This task"} is not running yet.`,
      html("p", {}, "If it is profiled, its report appears here."));
  }
}

async function fetchFleet(instance) {
  const fleet = await fleetOf(instance);
  const draw = () => {
    if (fleet) {
      showOnce(instance.end_date, () => {
        showFleet(fleet);
        bar.replaceChildren(downloadButton(() => download(null, fleet)));
      });
    } else {
      bar.replaceChildren();
      showMessage("There is no fleet report yet.", html("p", {}, "It appears here once the checks have been rolled up."));
    }
  };
  return { draw, waitMs: FINAL_STATES.has(instance.state) ? null : POLL_MS };
}

// The run's state is read first, so that the list that follows its end is complete.
async function fetchList() {
  const run = await get(RUN_API);
  const only = place.task ? { task_id: place.task } : {};
  const list = run && await get(`dags/${segment(place.dag)}/tries`, { run_id: place.run, ...only });
  const drawList = () => root.replaceChildren(runList(list, drawList));
  const draw = () => {
    if (!list) showMessage("Airflow has no such run.");
    else if (list.rows.length || list.notes.length) showOnce(JSON.stringify(list), drawList);
    else showEmpty(`No task in this run has a GPU profile${FINAL_STATES.has(run.state) ? "" : " so far"}.`);
  };
  const isOver = !list || (FINAL_STATES.has(run.state) && !list.rows.some((row) => row.state === "running"));
  return { draw, waitMs: isOver ? null : LIST_POLL_MS };
}

function showBar(instance, tryNumber, profile) {
  const key = [instance.try_number, tryNumber, Boolean(profile), profile?.is_summary].join();
  if (key === tab.barKey) return;
  tab.barKey = key;
  const options = Array.from({ length: instance.try_number }, (_, i) => (
    html("option", { value: i + 1, selected: i + 1 === tryNumber ? "" : null }, `Try ${i + 1}`)));
  const tries = html("select", { "aria-label": "Try" }, options);
  tries.addEventListener("change", () => {
    tab.chosenTry = Number(tries.value) === instance.try_number ? null : Number(tries.value);
    timeline.zoom = null;
    poll();
  });
  bar.replaceChildren();
  fill(bar, {}, [
    profile?.is_summary && html("span", { class: "remark" }, "Only a summary of this try is kept."),
    parent === window && html("a", { href: `tab?${new URLSearchParams({ dag: place.dag, run: place.run })}` }, "Whole run"),
    instance.try_number > 1 && tries,
    profile && downloadButton(() => download(asDrawn(page.profile))),
  ]);
}

// A file has no Airflow to ask, so it keeps the ending that is shown here.
function asDrawn(profile) {
  const state = stateOf(profile);
  return ENDINGS.has(state) ? { ...profile, state, report: reportOf(profile, state), status: "fail" } : profile;
}

function downloadButton(onClick) {
  const button = html("button", {}, "Download report");
  button.addEventListener("click", onClick);
  return button;
}

function download(profile, fleet = null) {
  const copy = document.implementation.createHTMLDocument("GPU profile");
  const data = (id, value) => html("script", { id, type: "application/json" }, JSON.stringify(value).replaceAll("<", "\\u003c"));
  copy.head.prepend(html("meta", { charset: "utf-8" }), html("meta", { name: "viewport", content: "width=device-width" }));
  copy.head.append(document.getElementById("gpucal-style").cloneNode(true));
  fill(copy.body, {}, [
    html("main", { id: "gpucal" }),
    data("gpucal-data", profile),
    fleet && data("gpucal-fleet", fleet),
    document.getElementById("gpucal-script").cloneNode(true)]);
  const url = URL.createObjectURL(new Blob([`<!doctype html>${copy.documentElement.outerHTML}`], { type: "text/html" }));
  html("a", { href: url, download: `${place.task}-gpu.html` }).click();
  setTimeout(() => URL.revokeObjectURL(url), 10000);
}

// What is already drawn outlasts a fault of the API, but is not called live or shown green.
function showOutage(error) {
  if (!root.querySelector("header, .run-list")) {
    showMessage("The GPU profile could not be shown.", html("p", {}, error.message));
    return;
  }
  outage.textContent = `${error.message} This is how things stood at ${tab.heardAt.toLocaleTimeString()}.`;
  outage.hidden = false;
  if (page.profile && stateOf(page.profile) === "running") showOnce("outage", () => showProfile(page.profile, "unconfirmed"));
}

async function poll() {
  clearTimeout(tab.timer);
  const turn = ++tab.turn;
  if (document.hidden) return;
  let waitMs = POLL_MS;
  try {
    const latest = await (place.task ? fetchTask() : fetchList());
    if (turn !== tab.turn) return;
    tab.heardAt = new Date();
    outage.hidden = true;
    latest.draw();
    waitMs = latest.waitMs ?? (Date.now() < tab.awakeUntil ? POLL_MS : null);
  } catch (error) {
    if (turn !== tab.turn) return;
    showOutage(error);
  }
  tab.timer = waitMs && setTimeout(poll, waitMs);
}

function wake() {
  tab.awakeUntil = Date.now() + AWAKE_MS;
  tab.timer ??= setTimeout(poll, POLL_MS);
}

function followTheme() {
  const theirs = parent.document.documentElement;
  const copy = () => ["light", "dark"].forEach((name) => (
    document.documentElement.classList.toggle(name, theirs.classList.contains(name))));
  new MutationObserver(copy).observe(theirs, { attributeFilter: ["class"] });
  copy();
}

if (parent !== window) {
  followTheme();
  const untilClosed = new AbortController();
  addEventListener("pagehide", () => untilClosed.abort());
  parent.addEventListener("click", wake, { capture: true, signal: untilClosed.signal });
}
document.addEventListener("visibilitychange", poll);
poll();
