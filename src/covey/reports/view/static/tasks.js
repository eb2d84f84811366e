// The list of tasks, cases and changes, its filters, and the grid.
const LIST_SIZE = 50;
const GRID_ROWS = 20;
const MAX_LOADED_UNASKED = 200_000; // tasks
const NO_AXIS = "(none)";
const decodedTables = new WeakMap();

// Returns a part from view/rows.py with an object for each row.
function decoded(part) {
  if (part && !decodedTables.has(part)) {
    const { texts } = part;
    const rows = part.rows.map(([id, label, verdict, reason, seconds, isCached, marks, group, values, attempts]) => ({
      id, label: label || id, verdict: VERDICTS[verdict]?.name ?? "gone", reason: texts[reason], seconds, isCached,
      marks: texts[marks], group: texts[group], values, attempts, searched: null,
    }));
    decodedTables.set(part, { ...part, rows, axes: new Map(part.axes.map(([name, values], at) => [name, { at, values }])) });
  }
  return decodedTables.get(part);
}

const overview = () => site.part("overview");
const table = (name) => decoded(site.part(name));
const hasFilter = () => FILTERS.some((name) => params.has(name));
const searchWords = () => (params.get("q") ?? "").toLowerCase().split(/\s+/).filter(Boolean);

// Returns the rows that pass the filters other than the grid's. `within` is the id of their task, if any.
function filtered(rows, within) {
  const words = within ? [] : searchWords();
  const verdicts = within ? [] : params.getAll("verdict");
  const group = !within && (params.get("change") ?? params.get("cause"));
  const parent = within ?? params.get("in");
  if (!(words.length || verdicts.length || group || parent)) return rows;
  const hasWords = (row) => {
    row.searched ??= [row.label, row.label === row.id ? "" : row.id, row.reason, row.marks].join("\n").toLowerCase();
    return words.every((word) => row.searched.includes(word));
  };
  return rows.filter((row) => (!verdicts.length || verdicts.includes(row.verdict)) && (!group || row.group === group)
    && (!parent || row.id.startsWith(`${parent}/`) || row.id.startsWith(`${parent}::`)) && (!words.length || hasWords(row)));
}

function inCell(rows, axes) {
  return params.getAll("where").reduce((rest, pair) => {
    const equals = pair.indexOf("=");
    const axis = axes.get(pair.slice(0, equals));
    const value = axis?.values.indexOf(pair.slice(equals + 1));
    return axis ? rest.filter((row) => row.values[axis.at] === value) : [];
  }, rows);
}

function ordered(tasks, cases) {
  if (params.get("sort") === "time") return tasks.concat(cases).sort((a, b) => (b.seconds ?? 0) - (a.seconds ?? 0));
  if (!cases.length) return tasks;
  const isRed = (row) => RED.has(row.verdict);
  const rows = tasks.concat(cases);
  return rows.filter(isRed).concat(rows.filter((row) => !isRed(row)));
}

function Row({ row }) {
  const time = row.isCached ? "cached" : row.seconds !== null && duration(row.seconds);
  const label = html`<code>${row.label}</code>`;
  const [firstMark, ...otherMarks] = row.marks?.split("; ") ?? [];
  return html`<li class="row">
    <${Badge} verdict=${row.verdict} />
    <div>
      ${row.verdict === "gone" ? label : html`<${Link} to=${{ id: row.id }} data-id=${row.id}>${label}<//>`}
      ${row.marks && html`<div class="marks"><b>${firstMark}</b>${otherMarks.map((text) => `; ${text}`)}</div>`}
      ${row.reason && html`<div class="faint reason">${row.reason}</div>`}
    </div>
    <span class="faint time">${time}</span>
  </li>`;
}

function Rows({ rows }) {
  return html`<ul class="rows">${rows.map((row) => html`<${Row} key=${row.id} row=${row} />`)}</ul>`;
}

function PagedRows({ rows, total = rows.length, name = "page" }) {
  const top = useRef();
  const page = pageOf(name, total, LIST_SIZE);
  const showTop = () => top.current.getBoundingClientRect().top < 0 && top.current.scrollIntoView();
  return html`<div ref=${top}>
    <${Rows} rows=${rows.slice(page.from, page.to)} />
    <${Pager} page=${page} noun="results" onTurn=${showTop} />
  </div>`;
}

// Returns the names of the tables that the list needs for the address. The second has cases.
function listedTables() {
  if (params.has("change")) return ["changes", null];
  const mayHaveCases = overview().cases > 0 && !params.has("cause") && !params.has("where");
  if (params.has("cases") && mayHaveCases) return [null, "cases"];
  return ["tasks", mayHaveCases && (params.has("q") || params.has("in")) ? "cases" : null];
}

function List() {
  const isFirstPage = !(hasFilter() || params.has("page") || params.has("sort"));
  const names = isFirstPage ? [null, null] : listedTables();
  const [tasks, cases] = names.map((name) => name && table(name));
  const isLoaded = tasks !== undefined && cases !== undefined;
  const filters = JSON.stringify([...FILTERS, "sort"].map((name) => params.getAll(name)));
  const found = useMemo(() => {
    const ownTasks = tasks ? inCell(filtered(tasks.rows), tasks.axes) : [];
    const ownCases = cases ? filtered(cases.rows) : [];
    return { rows: ordered(ownTasks, ownCases), tasks: ownTasks.length, cases: ownCases.length };
  }, [tasks, cases, filters]);
  const counts = [names[0] && counted(found.tasks, names[0] === "changes" ? "result" : "task"), names[1] && counted(found.cases, "case")];
  const controls = html`
    <span id="found" class="faint" role="status">${isFirstPage ? counted(overview().tasks, "task") : isLoaded && counts.filter(Boolean).join(", ")}</span>
    ${overview().cases > 0 && !hasFilter() && html`<${Link} to=${{ cases: "1" }}>${counted(overview().cases + overview().cases_left_out, "case")}<//>`}
    <${Choice} label="order" name="sort" value=${chosen("sort", ["", "time"])} choices=${[["", "red first"], ["time", "longest first"]]} />`;
  return html`<${Card} id="list" title="Results" controls=${controls}>
    ${!isLoaded && html`<${Loading} />`}
    ${isFirstPage && html`<${PagedRows} rows=${decoded(overview().first).rows} total=${overview().tasks} />`}
    ${!isFirstPage && isLoaded && html`<${PagedRows} rows=${found.rows} />`}
    ${cases && html`<${CasesLeftOut} />`}
  <//>`;
}

function CasesLeftOut() {
  const text = `This page lacks ${counted(overview().cases_left_out, "case")} of the run; \`covey show\` and the JSON report have all.`;
  return overview().cases_left_out > 0 && html`<p class="problem">${text}</p>`;
}

// The children and cases of one task.
function Within({ id, hasChildren, hasCases }) {
  const tasks = hasChildren ? table("tasks") : null;
  const cases = hasCases ? table("cases") : null;
  const rows = useMemo(() => ordered(filtered(tasks?.rows ?? [], id), filtered(cases?.rows ?? [], id)), [tasks, cases, id]);
  const isLoaded = tasks !== undefined && cases !== undefined;
  if (isLoaded && !rows.length && !overview().cases_left_out) return null;
  const title = [hasChildren && "children", hasCases && "cases"].filter(Boolean).join(" and ");
  const controls = isLoaded && html`<span class="faint">${number(rows.length)}</span> <${Link} to=${{ in: id }} fresh>Search them<//>`;
  return html`<${Card} id="within" title=${sentence(title)} controls=${controls}>
    ${isLoaded ? html`<${PagedRows} rows=${rows} name="inner" />` : html`<${Loading} />`}
    ${hasCases && html`<${CasesLeftOut} />`}
  <//>`;
}

// Links that each take one filter away.
function ActiveFilters() {
  const cause = overview().causes.find(([key]) => key === params.get("cause"));
  const chips = [
    params.has("change") && [params.get("change"), { change: null }],
    params.has("cause") && [`cause: ${cause?.[3] ?? "another"}`, { cause: null }],
    params.has("where") && [params.getAll("where").join(", "), { where: null }],
    params.has("in") && [`within ${params.get("in")}`, { in: null }],
    params.has("cases") && ["cases", { cases: null }],
    params.has("verdict") && [params.getAll("verdict").join(", "), { verdict: null }],
  ].filter(Boolean);
  return html`<p class="controls" id="filters">
    ${chips.map(([text, to]) => html`<${Link} key=${Object.keys(to)[0]} class="chip" to=${to} aria-label="Remove the filter ${text}">${text} ×<//>`)}
    <${Link} to=${{}} fresh>Show everything<//>
  </p>`;
}

// Returns the indexes of an axis's values that some row has. Those with red come first if one page cannot hold all.
function valuesInUse(rows, axis, pageSize) {
  if (!axis) return [0];
  const states = new Uint8Array(axis.values.length);
  for (const row of rows) states[row.values[axis.at]] |= RED.has(row.verdict) ? 3 : 1;
  const used = [...states.keys()].filter((value) => states[value]);
  return used.length > pageSize ? used.sort((a, b) => states[b] - states[a]) : used;
}

// Returns the start that long labels share, up to a separator.
function sharedStart(labels) {
  let start = labels.length > 1 && labels.some((text) => text.length > 20) ? labels[0] : "";
  for (const text of labels) while (!text.startsWith(start) || text === start && start) start = start.slice(0, -1);
  return start.match(/^.{3,}[/_.-]/s)?.[0] ?? "";
}

function Cell({ counts, where }) {
  const present = VERDICTS.filter(({ name }) => counts[name]).map(({ name }) => name);
  const sum = (names) => names.reduce((total, name) => total + counts[name], 0);
  const ran = present.filter((name) => !["skip", "blocked", "cancelled"].includes(name));
  const reds = present.filter((name) => RED.has(name));
  const worst = ran.findLast((name) => RED.has(name)) ?? reds.at(-1) ?? ran.at(-1) ?? present[0];
  const total = sum(present);
  const own = reds.length ? sum(reds) : counts[worst];
  const share = own === total ? number(total) : `${number(own)}/${number(total)}`;
  const text = `${where.join(", ")}: ${present.map((name) => `${number(counts[name])} ${name}`).join(", ")}`;
  const isChosen = params.getAll("where").join("\n") === where.join("\n");
  return html`<${Link} class="cell ${toneOf(worst)}" to=${{ where: isChosen ? null : where }} title=${text} aria-label=${text} aria-current=${isChosen}>
    ${SIGNS[worst]}${total > 1 && ` ${share}`}
  <//>`;
}

function GridTable({ tasks, names, width }) {
  const axes = names.map((name) => tasks.axes.get(name));
  const filters = JSON.stringify(FILTERS.filter((name) => name !== "where").map((name) => params.getAll(name)));
  const rows = useMemo(() => filtered(tasks.rows), [tasks, filters]);
  const layouts = useMemo(() => axes.map((axis) => {
    const start = sharedStart(axis?.values.filter(Boolean) ?? []);
    const longest = (axis?.values ?? []).reduce((most, text) => Math.max(most, text.length - start.length), 1);
    return { start, width: 8 * longest + 16 };
  }), axes);
  const headWidth = Math.min(layouts[0].width, width * 0.45);
  const perCell = rows.length / (axes[0]?.values.length ?? 1) / (axes[1]?.values.length ?? 1);
  const cellWidth = Math.max(perCell > 1 ? 76 : 40, Math.min(layouts[1].width, 100));
  const sizes = [GRID_ROWS, Math.max(1, Math.floor((width - headWidth) / (cellWidth + 3)))];
  const used = useMemo(() => axes.map((axis, at) => valuesInUse(rows, axis, sizes[at])), [rows, ...axes, ...sizes]);
  const pages = ["down", "across"].map((name, at) => pageOf(name, used[at].length, sizes[at]));
  const shown = pages.map((page, at) => used[at].slice(page.from, page.to));
  const cells = useMemo(() => {
    const found = new Map(shown[0].map((value) => [value, new Map()]));
    for (const row of rows) {
      const line = found.get(axes[0] ? row.values[axes[0].at] : 0);
      const column = axes[1] ? row.values[axes[1].at] : 0;
      if (line && !line.has(column)) line.set(column, {});
      if (line) line.get(column)[row.verdict] = (line.get(column)[row.verdict] ?? 0) + 1;
    }
    return found;
  }, [used, pages[0].index]);
  const head = (at, value) => (axes[at] ? axes[at].values[value].slice(layouts[at].start.length) || "–" : "all");
  const where = (...values) => values.flatMap((value, at) => (axes[at] ? [`${names[at]}=${axes[at].values[value]}`] : []));
  if (!rows.length) return html`<p class="faint">No task passes the filters.</p>`;
  return html`
    <table id="grid" style=${{ maxWidth: `${headWidth + 130 * shown[1].length}px` }}>
      <thead><tr><td style=${{ width: `${headWidth}px` }}></td>${shown[1].map((column) => html`<th scope="col" key=${column}>${head(1, column)}</th>`)}</tr></thead>
      <tbody>${shown[0].map((value) => html`<tr key=${value}>
        <th scope="row">${head(0, value)}</th>
        ${shown[1].map((column) => html`<td key=${column}>
          ${cells.get(value).has(column) && html`<${Cell} counts=${cells.get(value).get(column)} where=${where(value, column)} />`}
        </td>`)}
      </tr>`)}</tbody>
    </table>
    ${perCell > 1 && html`<p class="faint">A cell has the sign of its worst verdict. If that is red, it counts the red tasks among all.</p>`}
    ${layouts.map(({ start }, at) => start && html`<p class="faint">Each ${names[at]} begins with <code>${start}</code></p>`)}
    <div class="controls"><${Pager} page=${pages[0]} noun="rows" /><${Pager} page=${pages[1]} noun="columns" /></div>
    ${pages.some((page) => page.last) && overview().heading.red > 0 && html`<p class="faint">Where not all fit, those with red come first.</p>`}`;
}

function Grid() {
  const holder = useRef();
  const width = useWidth(holder);
  const { grid, tasks: size } = overview();
  const isWanted = !site.isServed || size <= MAX_LOADED_UNASKED || hasFilter() || params.has("rows");
  const tasks = isWanted ? table("tasks") : undefined;
  const choices = [...(tasks?.axes.keys() ?? []), NO_AXIS];
  const names = [chosen("rows", choices, grid[0]), chosen("columns", choices, grid[1] ?? NO_AXIS)];
  const choice = (name, at) => html`<${Choice} label=${name} name=${name} value=${names[at]} choices=${choices} also=${{ down: null, across: null }} />`;
  return html`<${Card} id="matrix" title="Matrix" controls=${tasks && ["rows", "columns"].map(choice)}>
    <div ref=${holder}>
      ${!isWanted && html`<${Link} to=${{ rows: grid[0] }}>Load all ${counted(size, "task")} to draw it<//>`}
      ${isWanted && !tasks && html`<${Loading} />`}
      ${tasks && width > 0 && html`<${GridTable} tasks=${tasks} names=${names} width=${width} />`}
    </div>
  <//>`;
}
