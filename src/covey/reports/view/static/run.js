// Puts the view of a run together.
const TABS = { "": "Results", metrics: "Metrics", compare: "Compare", flaky: "Flaky", timeline: "Timeline" };

function Results({ maySeeEarlier, live }) {
  const hasGrid = overview().grid.length > 0 && !params.has("change") && !params.has("cases");
  return html`
    ${hasFilter() ? html`<${ActiveFilters} />` : html`<div class="columns">
      <div><${Changes} maySeeEarlier=${maySeeEarlier} /></div>
      <div><${Causes} /><${Notes} /></div>
    </div>`}
    <div class="columns">
      ${hasGrid && html`<div key="grid"><${Grid} /></div>`}
      <div key="list"><${List} /></div>
    </div>
    ${live}`;
}

// `waiting` stands in for the tabs until there is an overview, and `live` is what a server adds to the first tab.
function RunView({ maySeeEarlier = true, waiting, live }) {
  const tab = chosen("tab", Object.keys(TABS));
  const id = params.get("id");
  useFocusOnReturn(id !== null);
  const panels = { "": Results, metrics: Metrics, compare: Comparisons, flaky: Flaky, timeline: Timeline };
  const link = ([name, title]) => html`<${Link} key=${name} to=${{ tab: name, id: null, inner: null }} aria-current=${name === tab && "page"}>${title}<//>`;
  let panel = waiting;
  if (id !== null) panel = html`<${EntryPage} id=${id} />`;
  else if (overview()) panel = html`<${panels[tab]} maySeeEarlier=${maySeeEarlier} live=${live} />`;
  return html`
    <div class="tabs">
      <nav aria-label="Parts of the run">${Object.entries(TABS).map(link)}</nav>
      <${TextField} id="search" name="q" also=${{ tab: null, id: null }} placeholder="Search tasks, cases and messages" aria-label="Search" />
    </div>
    <div id="panel">${panel}</div>`;
}
