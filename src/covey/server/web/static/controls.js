// What a server adds to the view of a run: its buttons and forms, and its unfinished tasks.
const ACTIONS = { pause: "Pause", unpause: "Unpause", stop: "Stop", rerun: "Rerun failed" };
const REPORT_NAMES = { json: "JSON Lines", junit: "JUnit", html: "HTML", csv: "CSV", trace: "Trace", markdown: "Markdown" };
const visitKey = crypto.getRandomValues(new BigUint64Array(1)).toString(); // so that one visit starts one rerun
let formsSent = 0;

function runState() {
  const lifetime = (state) => {
    if (!state.version && !state.view_problem) return 200;
    return state.is_active ? 1000 : 3000;
  };
  const onRefusal = (error) => error.status === 404 && location.reload();
  return fetched(`${site.path}/view`, { version: formsSent, lifetime, onRefusal });
}

let viewVersion = ""; // the last one stays while the next is worked out

function servedPart(name) {
  viewVersion = runState()?.version || viewVersion;
  return viewVersion ? fetched(`${site.path}/view/parts/${name}`, { version: viewVersion }) : undefined;
}

function servedEntry(id) {
  const isActive = runState().is_active;
  const lifetime = (entry) => (isActive && (!entry || entry.is_live) ? 1000 : Infinity);
  const keeps = (entry, earlier) => isActive && !entry && earlier; // it has ended, and is about to be stored
  return fetched(`${site.path}/view/entry?${new URLSearchParams({ id })}`, { version: isActive, lifetime, keeps });
}

// Returns a function that sends a form unless one is on its way, and what the server had against the last one.
function useForm() {
  const isBusy = useRef(false);
  const [problem, setProblem] = useState("");
  const send = async (action, fields = {}) => {
    if (isBusy.current) return null;
    isBusy.current = true;
    try {
      const answer = await sendForm(`${site.path}/${action}`, fields);
      setProblem("");
      return answer;
    } catch (error) {
      setProblem(sentence(error instanceof Refusal ? error.message : "there is no connection to the server"));
      return null;
    } finally {
      isBusy.current = false;
      formsSent++;
      redraw();
    }
  };
  return [send, problem && html`<p class="problem" role="alert">${problem}</p>`];
}

function Actions({ actions }) {
  const [send, problem] = useForm();
  const button = (action) => {
    const onClick = async (event) => {
      if (event.detail > 1) return; // the second half of a double click, which may have come from another button
      const answer = await send(action, { once: visitKey });
      if (answer && action === "rerun") location.assign(`/runs/${answer.number}`);
    };
    // Pause and Unpause are one button where they take turns, so that it keeps the focus.
    const key = action === "unpause" && !actions.includes("pause") ? "pause" : action;
    return html`<button key=${key} onClick=${onClick}>${ACTIONS[action]}</button>`;
  };
  return html`<div class="controls" id="actions">${problem}${actions.map(button)}</div>`;
}

function EditForm({ labels }) {
  const [send, problem] = useForm();
  const edited = useRef(new Set()); // only these are sent, or they would undo what another user has changed
  const onSubmit = async (event) => {
    event.preventDefault();
    const form = event.target;
    if (!(await send("edit", Object.fromEntries([...edited.current].map((name) => [name, form.elements[name].value]))))) return;
    edited.current.clear();
    form.reset();
  };
  return html`<details><summary>Edit</summary>
    <form class="controls" onSubmit=${onSubmit} onInput=${(event) => edited.current.add(event.target.name)}>
      <label>Name <input name="name" defaultValue=${labels.name} maxlength="200" /></label>
      <label>Description <textarea name="description" defaultValue=${labels.description} rows="1" maxlength="10000"></textarea></label>
      <label>Priority <input type="number" name="priority" defaultValue=${labels.priority} required /></label>
      <button>Save</button>
    </form>
    ${problem}
  </details>`;
}

function SharingForm({ shares }) {
  const [send, problem] = useForm();
  const onSubmit = async (event) => {
    event.preventDefault();
    if (await send("share", Object.fromEntries(new FormData(event.target)))) event.target.reset();
  };
  const users = Object.entries(shares);
  return html`<details><summary>Sharing${users.length > 0 && ` (${users.length})`}</summary>
    ${users.map(([user, right]) => html`<p key=${user}>
      ${user}: ${right} <button aria-label="Unshare with ${user}" onClick=${() => send("unshare", { user })}>Unshare</button>
    </p>`)}
    <form class="controls" onSubmit=${onSubmit}>
      <label>User <input name="user" required /></label>
      <label>Right <select name="right"><option>read</option><option>full</option></select></label>
      <button>Share</button>
    </form>
    ${problem}
  </details>`;
}

// Rows of an id, a label, a verdict or a state, and a reason.
function BriefRows({ id, title, rows, total }) {
  const controls = total > rows.length && html`<span class="faint">the first ${rows.length} of ${number(total)}</span>`;
  const asRow = ([own, label, verdict, reason]) => ({ id: own, label, verdict, reason, seconds: null });
  return rows.length > 0 && html`<${Card} id=${id} title=${title} controls=${controls}><${Rows} rows=${rows.map(asRow)} /><//>`;
}

function ServedRunPage() {
  const state = runState();
  if (!state) return html`<${Loading} />`;
  const { heading, labels } = state;
  const shown = overview();
  const isBehind = shown && (shown.heading.red !== heading.red || shown.heading.to_go !== heading.to_go);
  const reds = html`<${BriefRows} key="reds" id="reds" title="Red" rows=${state.reds} total=${heading.red} />`;
  const unfinished = html`<${BriefRows} key="unfinished" id="unfinished" title="Unfinished" rows=${state.unfinished} total=${heading.to_go} />`;
  const progress = state.view_problem
    ? html`<p class="problem" role="alert">${state.view_problem}</p>`
    : html`<p class="faint loading" role="status">Reading the results of ${counted(heading.tasks, "task")}…</p>`;
  const lag = isBehind && `The parts below have the first ${number(shown.tasks)} results, and will follow.`;
  return html`
    <${RunHeading} heading=${heading} controls=${html`<${Actions} actions=${state.actions} />`}
      facts=${[state.owner, labels.priority !== "0" && `priority ${labels.priority}`]}>
      ${labels.description && html`<p class="description">${labels.description}</p>`}
      ${state.notifications.map(([text, isProblem]) => html`<p class=${isProblem ? "problem" : "faint"}>${text}</p>`)}
      <div class="controls" id="settings">
        <details><summary>Download</summary><p class="controls">
          ${state.reports.map((kind) => html`<a href="${site.path}/reports/${kind}">${REPORT_NAMES[kind] ?? kind}</a>`)}
        </p></details>
        ${state.may_edit && html`<${EditForm} labels=${labels} />`}
        ${state.shares && html`<${SharingForm} shares=${state.shares} />`}
        <span class="faint" id="lag">${shown && (state.view_problem || lag)}</span>
      </div>
    <//>
    <${RunView} maySeeEarlier=${Boolean(state.shares)} waiting=${html`${progress}${reds}${unfinished}`}
      live=${html`${unfinished}${shown?.heading.red < state.reds.length && reds}`} />`;
}
