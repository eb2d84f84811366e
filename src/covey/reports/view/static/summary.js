// What the terminal says of a run as a whole: its counts, changes, causes and flaky tasks.
const FEW_CAUSES = 5;

function Outcome({ heading }) {
  return html`<span class="badge outcome ${heading.tone}">${heading.outcome}</span>`;
}

function CountsBar({ heading }) {
  const shares = [...heading.counts.map(([verdict, count]) => [toneOf(verdict), count]), ["to-go", heading.to_go]];
  return html`<div class="bar" aria-hidden="true">
    ${shares.map(([tone, count]) => count > 0 && html`<span class=${tone} style=${{ flexGrow: count }}></span>`)}
  </div>`;
}

function RunHeading({ heading, facts = [], controls, children }) {
  useEffect(() => {
    document.title = `Run ${heading.number} ${heading.outcome}`;
  }, [heading.outcome]);
  const cached = heading.cached ? ` (${number(heading.cached)} cached)` : "";
  const own = [
    counted(heading.tasks, "task") + cached, heading.seconds && duration(heading.seconds), localTime(heading.started),
    heading.commit, heading.suite, ...facts, heading.stop_reason,
  ];
  const selected = params.getAll("verdict");
  const toggle = ([verdict, count]) => {
    const isOn = selected.includes(verdict);
    const next = isOn ? selected.filter((each) => each !== verdict) : [...selected, verdict];
    const onClick = () => go(addressWith({ verdict: next, tab: null, id: null }));
    return html`<button key=${verdict} class=${toneOf(verdict)} aria-pressed=${isOn} onClick=${onClick}>
      <span aria-hidden="true">${SIGNS[verdict]} </span>${number(count)} ${verdict}
    </button>`;
  };
  return html`<header id="head">
    <div class="title">
      <h1>Run ${heading.number} <span class="name">${heading.name}</span> <${Outcome} heading=${heading} /></h1>
      ${controls}
    </div>
    <p id="facts" class="faint">${own.filter(Boolean).join(" · ")}</p>
    ${heading.problem && html`<p class="problem">${heading.problem}</p>`}
    <${CountsBar} heading=${heading} />
    <div class="controls" id="counts" role="group" aria-label="Show only these verdicts">
      ${heading.counts.map(toggle)}
      ${heading.to_go > 0 && html`<span class="faint" id="to-go">${number(heading.to_go)} to go</span>`}
    </div>
    ${children}
  </header>`;
}

function Changes({ maySeeEarlier }) {
  const { changes, heading } = overview();
  if (!changes) {
    const why = maySeeEarlier ? "There is no earlier run to compare it with." : "Only its owner and admins see how it differs from earlier runs.";
    return html`<${Card} id="changes" title="Changes"><p class="faint">${why}</p><//>`;
  }
  const before = site.isServed && changes.run ? html`<a href="/runs/${changes.run}">${changes.before}</a>` : changes.before;
  const first = decoded(changes.first).rows;
  const more = changes.sections.reduce((total, [, count]) => total + count, 0) - first.length;
  return html`<${Card} id="changes" title=${html`Changes from ${before}`}>
    <p><b id="totals">${changes.totals}</b>${["running", "paused", "waiting"].includes(heading.outcome) && " so far"}</p>
    ${changes.commit && heading.commit && html`<p class="faint">From ${changes.commit} to ${heading.commit}</p>`}
    ${!changes.is_same_selection && html`<p class="faint">The two have different suites or selections.</p>`}
    ${changes.passed_over && html`<p class="faint">Passed over, for --failed or another suite, name or selection: run ${changes.passed_over}</p>`}
    <p class="controls">${changes.sections.map(([title, count, isRed]) => html`
      <${Link} key=${title} class="chip ${isRed ? "red" : ""}" to=${{ change: title }} fresh>${number(count)} ${title}<//>`)}
    </p>
    <${Rows} rows=${first} />
    ${more > 0 && html`<p class="faint">and ${number(more)} more, which the links above list</p>`}
  <//>`;
}

function Causes() {
  const { causes, explanations, with_other_causes: others } = overview();
  const shown = params.has("causes") ? causes : causes.slice(0, FEW_CAUSES);
  return causes.length > 0 && html`<${Card} id="causes" title="Why it is red">
    ${explanations.map((text) => html`<p class="explanation"><b>${text}</b></p>`)}
    <ul class="rows">${shown.map(([key, verdict, count, text, workers]) => html`<li class="row" key=${key}>
      <span class="badge red">${number(count)} ${verdict}</span>
      <div><${Link} to=${{ cause: key }} fresh>${text || verdict}<//> ${workers && html`<span class="faint">on ${workers}</span>`}</div>
    </li>`)}</ul>
    ${shown.length < causes.length && html`<${Link} to=${{ causes: "all" }}>${counted(causes.length - shown.length, "more cause")}<//>`}
    ${others > 0 && shown === causes && html`<p class="faint">and ${number(others)} more with other causes</p>`}
  <//>`;
}

function Notes() {
  const { notices, notes, cache } = overview();
  const lines = [...notices, ...cache, ...notes];
  return lines.length > 0 && html`<${Card} id="notes" title="Notes"><${Lines} lines=${lines} /><//>`;
}

function Flaky() {
  const { lines, heads, rows, conclusion, left_out: leftOut } = overview().flaky;
  const linked = rows.map(([id, [label, ...cells]]) => [id, [html`<${Link} to=${{ id }}><code>${label}</code><//>`, ...cells]]);
  return html`<${Card} id="flaky" title="Flaky tasks and cases">
    <${Lines} lines=${lines} />
    ${rows.length > 0 && html`<${Table} heads=${heads} rows=${linked} />`}
    ${leftOut > 0 && html`<p class="faint">and ${number(leftOut)} more; \`covey flaky -v\` lists all</p>`}
    <${Lines} lines=${conclusion ?? ["Only the run's owner and admins see what earlier runs have shown."]} />
  <//>`;
}
