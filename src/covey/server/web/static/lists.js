// The pages of all runs, and of the workers.
const RUN_STATES = [["", "any"], "running", "passed", "failed", "stopped", "died"];

function queryOf(names) {
  return new URLSearchParams([...params].filter(([name]) => names.includes(name)));
}

function Trend({ owner, headings }) {
  const latest = headings.at(-1);
  const most = Math.max(1, ...headings.map((heading) => heading.red));
  const bar = (heading) => {
    const title = `run ${heading.number} ${heading.outcome}: ${number(heading.red)} red of ${number(heading.tasks)}${heading.commit && `, ${heading.commit}`}`;
    const height = heading.red ? 30 + (70 * heading.red) / most : 15;
    return html`<a key=${heading.number} href="/runs/${heading.number}" title=${title} aria-label=${title}>
      <span class=${heading.tone} style=${{ height: `${height}%` }}></span>
    </a>`;
  };
  const before = headings.length > 1 ? `; ${number(headings.at(-2).red)} in the run before` : "";
  return html`<section class="card" data-name=${latest.name}>
    <div class="controls"><h2><${Link} to=${{ name: latest.name, user: owner }} fresh>${latest.name}<//></h2><${Outcome} heading=${latest} /></div>
    <div class="trend">${headings.map(bar)}</div>
    <p class="faint">${owner} · ${number(latest.red)} red of ${number(latest.tasks)}${before}</p>
  </section>`;
}

function runCells([owner, heading]) {
  return [heading.number, [
    html`<a href="/runs/${heading.number}">${heading.number} ${heading.name}</a><div class="faint reason">${heading.suite}</div>`,
    html`<${Outcome} heading=${heading} />${heading.problem && html`<div class="problem">${heading.problem}</div>`}`,
    html`${heading.counts.map(([verdict, count]) => html`<span class="badge ${toneOf(verdict)}">${number(count)} ${verdict}</span>`)}
      ${heading.to_go > 0 && html`<span class="faint">${number(heading.to_go)} to go</span>`}`,
    owner, heading.commit, localTime(heading.started), heading.seconds > 0 && duration(heading.seconds),
  ]];
}

function RunsPage() {
  const query = queryOf(["name", "user", "branch", "state", "before"]);
  const list = useLatest(fetched(`/view/runs?${query}`, { lifetime: () => 1000 }));
  const named = useLatest(fetched(`/view/trends?${queryOf(["name", "user"])}`, { lifetime: () => 5000 }));
  const field = (name) => html`<label>${name} <${TextField} name=${name} also=${{ before: null }} /></label>`;
  const controls = html`<div class="controls" id="run-filters">
    ${["name", "user", "branch"].map(field)}
    <${Choice} label="state" name="state" value=${params.get("state") ?? ""} choices=${RUN_STATES} also=${{ before: null }} />
  </div>`;
  if (!list || !named) return html`<h1>Runs</h1><${Loading} />`;
  const none = query.size ? "No run passes the filters." : html`There is none that you may see. Start one with <code>covey run --on ${list.url}</code>.`;
  return html`
    <h1>Runs</h1>
    <div class="card">${controls}</div>
    <div class="trends" id="trends">
      ${named.trends.map(([owner, headings]) => html`<${Trend} key="${owner} ${headings[0].name}" owner=${owner} headings=${headings} />`)}
    </div>
    ${named.left_out > 0 && html`<p class="faint">The filters find the trends of ${counted(named.left_out, "more name")}.</p>`}
    <section class="card" id="runs" aria-label="Runs">
      ${list.runs.length ? html`<${Table} heads=${["run", "state", "verdicts", "user", "commit", "started", "time"]} rows=${list.runs.map(runCells)} />` : html`<p>${none}</p>`}
      <p class="controls">
        ${params.has("before") && html`<${Link} to=${{ before: null }}>Latest<//>`}
        ${list.has_older && html`<${Link} key="older" to=${{ before: list.runs.at(-1)[1].number }}>Older<//>`}
      </p>
    </section>`;
}

function WorkersPage() {
  const pool = fetched("/view/workers", { lifetime: () => 1000 });
  if (!pool) return html`<h1>Workers</h1><${Loading} />`;
  const keyed = (rows) => rows.map((cells) => [cells.slice(0, 2).join(" "), cells]);
  const waiting = pool.waiting.map(([run, id, label, , why]) => [`${run} ${id}`, [html`<code>${label}</code>`, html`<a href="/runs/${run}">Run ${run}</a>`, why]]);
  return html`<h1>Workers</h1>
    <div id="pool">
      <div class="card">
        ${pool.problem && html`<p class="problem">${pool.problem}</p>`}
        ${!pool.problem && !pool.workers.length && html`<p>None has joined.</p>`}
        ${pool.workers.length > 0 && html`<${Table} heads=${["worker", "slots", "memory", "GPUs", "platform", "labels", "problem"]} rows=${keyed(pool.workers)} />`}
        <${Lines} lines=${pool.notes} />
      </div>
      ${pool.devices.length > 0 && html`<${Card} title="Devices">
        <${Table} heads=${["worker", "device", "key", "kind", "state", "holder", "queue", "note"]} rows=${keyed(pool.devices)} />
      <//>`}
      ${waiting.length > 0 && html`<${Card} title="Why tasks wait" controls=${html`<span class="faint">the first few of each run</span>`}>
        <${Table} heads=${["task", "run", "why"]} rows=${waiting} />
      <//>`}
    </div>`;
}
