// Finds profiles through Airflow's REST API, as the user who is logged in. The keys are those of stored.py.

const place = Object.fromEntries(new URLSearchParams(location.search));
const segment = (name) => encodeURIComponent(name);
const RUN_API = `../api/v2/dags/${segment(place.dag)}/dagRuns/${segment(place.run)}`;
// Operators whose work runs elsewhere, and may return what `gpucal run --xcom` wrote.
const MAY_RETURN_A_PROFILE = /pod|kubernetes|docker|ssh|bash/i;
const REQUEST_TIMEOUT_MS = 20000;
const FAILED_STATES = new Set(["failed", "up_for_retry", "restarting"]);
const FINAL_STATES = new Set(["success", "failed", "skipped", "removed", "upstream_failed"]);

async function get(url, query = {}) {
  const signal = AbortSignal.timeout(REQUEST_TIMEOUT_MS);
  const response = await fetch(`${url}?${new URLSearchParams(query)}`, { signal }).catch(() => {
    throw new Error("Airflow's API does not answer.");
  });
  if (response.status === 404) return null;
  if (response.status === 401) throw new Error("Log in to Airflow to see GPU profiles.");
  if (response.status === 403) throw new Error("Your account may not read this task's data.");
  if (!response.ok) throw new Error(`Airflow's API answered with status ${response.status}.`);
  return response.json();
}

function getOf(instance, path) {
  return get(`${RUN_API}/taskInstances/${segment(instance.task_id)}/${path}`, { map_index: instance.map_index });
}

function hasEnded(airflowState) {
  return FINAL_STATES.has(airflowState) || FAILED_STATES.has(airflowState);
}

// A cleared task has no state, and keeps its last try's number until it is scheduled again.
async function airflowStateOf(instance, tryNumber) {
  if (tryNumber === instance.try_number && instance.state) return instance.state;
  return (tryNumber > 0 && (await getOf(instance, `tries/${tryNumber}`))?.state) || null;
}

// DockerOperator returns JSON as text, and SSHOperator returns that text in base64.
function asProfile(value) {
  try {
    if (typeof value === "string") return asProfile(JSON.parse(value.startsWith("eyJ") ? atob(value) : value));
  } catch {
    return null;
  }
  return value?.format === "gpucal.profile" && value.report ? value : null;
}

// The newest whole profile of that try, or else its summary. XCom keeps a try's values until the next one starts.
async function profileOf(instance, tryNumber, airflowState) {
  const state = await getOf(instance, `state-store/gpu_profile.try_${tryNumber}`);
  const stored = asProfile(state?.value);
  if (stored && airflowState === "running") return stored;

  const isOfTry = (profile) => profile?.context?.attempt === tryNumber;
  let xcom = await getOf(instance, "xcomEntries/gpu_profile");
  // An XCom backend leaves a reference here.
  if (xcom && !asProfile(xcom.value)) xcom = await getOf(instance, "xcomEntries/gpu_profile_view");
  const pushed = asProfile(xcom?.value);
  if (isOfTry(pushed) && !(stored && Date.parse(state.updated_at) > Date.parse(xcom.timestamp))) return pushed;
  if (stored) return stored;

  const summaries = (await getOf(instance, "xcomEntries/gpu_summary"))?.value;
  const summary = Array.isArray(summaries) && summaries.map(asProfile).find(isOfTry);
  return summary || (tryNumber === instance.try_number ? returnedProfileOf(instance) : null);
}

async function returnedProfileOf(instance) {
  return MAY_RETURN_A_PROFILE.test(instance.operator) ? asProfile(await resultOf(instance, "return_value")) : null;
}

async function fleetOf(instance) {
  const fleet = await resultOf(instance, "gpu_fleet_view");
  return fleet?.format === FLEET_FORMAT ? fleet : null;
}

// A value that names no try is the latest try's only if that has ended, and it was written since that was queued.
async function resultOf(instance, key) {
  const entry = FINAL_STATES.has(instance.state) ? await getOf(instance, `xcomEntries/${key}`) : null;
  return entry && !(Date.parse(entry.timestamp) < Date.parse(instance.queued_when)) ? entry.value : null;
}
