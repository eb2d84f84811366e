// Asks the server for what the pages show, and keeps that fresh.
const RETRY_DELAY = 2000;
const pageData = document.getElementById("page").dataset;
const answers = new Map();

class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

async function request(path, options = {}) {
  const answer = await fetch(path, { redirect: "manual", headers: { accept: "application/json" }, ...options });
  if (answer.type === "opaqueredirect") location.reload(); // to sign in again
  if (answer.ok) return answer.json();
  const body = await answer.json().catch(() => ({})); // a proxy's error is no JSON
  throw new Refusal(answer.status, body.error ?? `the server answers with status ${answer.status}`);
}

function sendForm(path, fields) {
  return request(path, { method: "POST", body: new URLSearchParams({ ...fields, key: pageData.key }) });
}

// Returns the last answer to a request, or undefined if there is none yet. It asks again if `version` has changed,
// or if `lifetime` gives the milliseconds for which the answer holds. The page is drawn again with each answer.
function fetched(path, { version = "", lifetime = () => Infinity, onRefusal, keeps = () => false } = {}) {
  if (!answers.has(path)) answers.set(path, { staleAt: 0 });
  const own = answers.get(path);
  const isDue = Date.now() >= own.staleAt && (!document.hidden || own.value === undefined);
  if (own.isLoading || !(isDue || (own.version !== version && !own.problem))) return own.value;
  own.isLoading = true;
  const finish = (milliseconds, problem) => {
    Object.assign(own, { version, problem, isLoading: false, staleAt: Date.now() + milliseconds });
    if (milliseconds < Infinity) setTimeout(redraw, milliseconds + 5);
    document.getElementById("connection").textContent = problem;
    redraw();
  };
  const onAnswer = (value) => {
    if (!keeps(value, own.value)) own.value = value;
    finish(lifetime(value), "");
  };
  const onError = (error) => {
    if (error instanceof Refusal) onRefusal?.(error);
    finish(RETRY_DELAY, error instanceof Refusal ? error.message : "no connection");
  };
  request(path).then(onAnswer, onError);
  return own.value;
}

document.addEventListener("visibilitychange", redraw);

// Returns the last value that was not undefined, so that a list stays while another is on its way.
function useLatest(value) {
  const latest = useRef();
  latest.current = value ?? latest.current;
  return latest.current;
}
