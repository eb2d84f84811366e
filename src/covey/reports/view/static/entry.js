// The page of one task or case.
const DIFF_STYLES = { "+": "plus", "-": "minus", "@": "faint" };
let lastOpened = null;

function Output({ output, isLive }) {
  const box = useRef();
  const isAtEnd = useRef(true);
  useLayoutEffect(() => {
    if (isLive && isAtEnd.current) box.current.scrollTop = box.current.scrollHeight;
  }, [output.text]);
  const onScroll = ({ target }) => {
    isAtEnd.current = target.scrollTop + target.clientHeight > target.scrollHeight - 20;
  };
  const colouredLine = (line) => html`<span class=${DIFF_STYLES[line[0]]}>${line}${"\n"}</span>`;
  return html`<div class="output" data-title=${output.title}>
    <p class="faint">
      <b>${output.title}</b>${output.cut && `, ${output.cut}`} <${Download} digest=${output.digest} name=${output.title}>download<//>
    </p>
    <pre ref=${box} tabindex="0" onScroll=${onScroll}>${output.title === "diff" ? output.text.split("\n").map(colouredLine) : output.text}</pre>
  </div>`;
}

function Outputs({ outputs = [], isLive }) {
  return outputs.map((output) => html`<${Output} key=${output.title} output=${output} isLive=${isLive} />`);
}

function Download({ digest, name, children }) {
  const address = `${site.path}/download/${digest}?${new URLSearchParams({ name })}`;
  return site.isServed && digest && html`<a href=${address} aria-label="Download ${name}">${children}</a>`;
}

function History({ id, history }) {
  const mark = ([run, verdict, text]) => {
    const title = `run ${run}: ${verdict}, ${text}`;
    const attributes = { key: run, class: `cell ${toneOf(verdict)}`, title, "aria-label": title };
    if (!site.isServed) return html`<span role="img" ...${attributes}>${SIGNS[verdict]}</span>`;
    return html`<a href="/runs/${run}?${new URLSearchParams({ id })}" ...${attributes}>${SIGNS[verdict]}</a>`;
  };
  const range = `runs ${history.results[0][0]} to ${history.results.at(-1)[0]}`;
  const earlier = history.earlier > 0 && `; \`covey history -v\` has ${counted(history.earlier, "earlier one")}`;
  return html`<${Card} id="history" title="History" controls=${history.results.length > 1 && html`<span class="faint">${range}${earlier}</span>`}>
    <div class="strip">${history.results.map(mark)}</div>
    <p id="conclusion">${history.conclusion}</p>
    <div class="curves">${history.trends.map((trend) => html`
      <${Curve} key=${trend.metric} name=${trend.metric} points=${trend.points} noun="run"><${Lines} lines=${trend.lines} /><//>`)}
    </div>
  <//>`;
}

// Returns what a file without room for an entry knows of it.
function entryFromRow(id) {
  const row = ["tasks", "cases"].map((name) => table(name).rows.find((each) => each.id === id)).find(Boolean);
  const left = ["This file has no room for its output and history; `covey show` and `covey history` have them."];
  return row ? { ...row, left_out: left, has_children: true, has_cases: true } : null;
}

function EntryPage({ id }) {
  const title = useRef();
  let entry = site.entry(id);
  if (entry === null && !site.isServed) entry = entryFromRow(id);
  useEffect(() => {
    lastOpened = id;
    title.current?.focus({ preventScroll: true });
    if (title.current?.getBoundingClientRect().top < 0) scrollTo(0, 0);
  }, [id, Boolean(entry)]);
  const back = html`<p><${Link} to=${{ id: null, inner: null }}>‹ Back to the run<//></p>`;
  if (entry === undefined) return html`${back}<${Loading} />`;
  if (!entry) return html`${back}<p class="card" role="alert">This page has no result for <code>${id}</code>; the search may find it.</p>`;
  const { facts = [], notes = [], related = [], sections = [], files = [], curves = {}, left_out: leftOut = [] } = entry;
  const open = (other) => ({ id: other, inner: null });
  return html`${back}
    <section class="card" id="entry">
      <h2 ref=${title} tabindex="-1"><${Badge} verdict=${entry.verdict} /> <code>${entry.label}</code></h2>
      ${entry.reason && html`<p class=${RED.has(entry.verdict) ? "problem" : ""}>${entry.reason}</p>`}
      ${related.map(([role, other, label]) => html`<p>${role} <${Link} to=${open(other)}><code>${label}</code><//></p>`)}
      ${notes.map((text) => html`<p><b>note:</b> ${text}</p>`)}
      ${facts.length > 0 && html`<dl>${facts.map(([name, text]) => html`<dt>${name}</dt><dd data-fact=${name}>${text}</dd>`)}</dl>`}
      ${entry.reproduce && html`<${Command} label="the line that reproduces it" text=${entry.reproduce} />`}
      ${leftOut.map((text) => html`<p class="faint left-out">${text}</p>`)}
      ${sections.map((own) => html`<div class="section">
        <h3><${Badge} verdict=${own.verdict} /> ${own.id ? html`<${Link} to=${open(own.id)}>${own.title}<//>` : own.title}</h3>
        ${own.reason && html`<p>${own.reason}</p>`}
        <${Outputs} outputs=${own.outputs} />
      </div>`)}
      <${Outputs} outputs=${entry.outputs} isLive=${entry.is_live} />
    </section>
    ${Object.keys(curves).length > 0 && html`<${Card} id="curves" title="Curves"><div class="curves">
      ${Object.entries(curves).map(([name, points]) => html`<${Curve} key=${name} name=${name} points=${points} noun="step" />`)}
    </div><//>`}
    ${entry.history && html`<${History} id=${entry.history.id} history=${entry.history} />`}
    ${(entry.has_children || entry.has_cases) && overview()
      && html`<${Within} id=${entry.id} hasChildren=${entry.has_children} hasCases=${entry.has_cases} />`}
    ${files.length > 0 && html`<${Card} id="files" title="Kept files"><ul class="files">${files.map(([name, size, digest]) => html`<li>
      ${site.isServed ? html`<${Download} digest=${digest} name=${name}>${name}<//>` : name} <span class="faint">${size}</span>
    </li>`)}</ul><//>`}`;
}

// Gives the focus back to the link that has opened an entry.
function useFocusOnReturn(isOpen) {
  useEffect(() => {
    if (isOpen || !lastOpened || document.activeElement !== document.body) return;
    [...document.querySelectorAll("a[data-id]")].findLast((link) => link.dataset.id === lastOpened)?.focus();
  }, [isOpen]);
}
