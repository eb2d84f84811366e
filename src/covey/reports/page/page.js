"use strict";
// A task's text reaches the page only through append() and attributes, never as markup.
const data = JSON.parse(document.getElementById("data").textContent);
const $ = (id) => document.getElementById(id);
const SIGNS = { pass: "✓", flaky: "≈", xfail: "○", skip: "–", quarantined: "Q", xpass: "↑", new: "+", near: "~", fail: "✗", timeout: "T", error: "!", blocked: "■", cancelled: "∅" };
const PAGE = { list: 100, rows: 60, columns: 30 };
const TASK = "(task)";
const NOTHING = "(none)";

const verdicts = data.verdicts.map(([name, red], rank) => (
  { name, red, rank, style: red ? "is-red" : name === "pass" ? "is-pass" : "is-mild" }));
const tasks = data.tasks.map(([id, verdict, reason, seconds, before, cached], index) => {
  const task = { id, index, seconds, cached, verdict: verdicts[verdict], reason: data.reasons[reason], before: verdicts[before] };
  task.change = before === -1 ? "added" : data.changes[before]?.[verdict] || null;
  return task;
});
const view = { verdicts: new Set(), change: null, cell: null, page: { list: 0, rows: 0, columns: 0 } };
let shown = tasks;

function valueOf(task, axis) {
  if (axis === NOTHING) return "";
  if (axis === TASK) return task.id.split(/[[/]/, 1)[0];
  const id = task.id;
  const at = Math.max(id.indexOf(`[${axis}=`), id.indexOf(`,${axis}=`));
  // Within a child's name, brackets mean nothing.
  if (at < 0 || at > id.indexOf("]") || id.lastIndexOf("/", id.indexOf("[")) >= 0) return "–";
  const from = at + axis.length + 2, comma = id.indexOf(",", from), end = id.indexOf("]", from);
  return id.slice(from, comma >= 0 && comma < end ? comma : end);
}

function element(tag, attributes = {}, ...children) {
  const isSvg = ["g", "line", "polyline", "text", "title"].includes(tag);
  const made = isSvg ? document.createElementNS($("plot").namespaceURI, tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) made[name] = value;
    else if (value !== false) made.setAttribute(name, value);
  }
  made.append(...children);
  return made;
}

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (groups.has(key)) groups.get(key).push(item);
    else groups.set(key, [item]);
  }
  return groups;
}

const number = (n) => n.toLocaleString("en");
const figure = (n, digits = 4) => String(Number(n.toPrecision(digits)));
const duration = (s) => (s < 1 ? `${Math.round(s * 1000)}ms` : s < 120 ? `${s.toFixed(1)}s` : `${(s / 60).toFixed(1)}m`);
const label = (verdict) => `${SIGNS[verdict.name]} ${verdict.name}`;

// Returns one page of the items, and adds buttons for the others.
function paged(items, kind, holder, redraw) {
  const size = PAGE[kind], last = Math.max(0, Math.ceil(items.length / size) - 1);
  const page = (view.page[kind] = Math.min(view.page[kind], last));
  const turn = (text, to) => element("button",
    { disabled: to < 0 || to > last, "aria-label": `${text === "‹" ? "previous" : "next"} ${kind}`, onclick: () => { view.page[kind] = to; redraw(); } }, text);
  const range = `${number(page * size + 1)}–${number(Math.min(items.length, (page + 1) * size))} of ${number(items.length)}`;
  if (last) holder.append(" ", turn("‹", page - 1), ` ${kind === "list" ? "" : kind} ${range} `, turn("›", page + 1));
  return items.slice(page * size, (page + 1) * size);
}

function drawGrid() {
  const [rowAxis, columnAxis] = [$("rows").value, $("columns").value];
  $("grid-pages").replaceChildren();
  // Where one page cannot hold an axis, the values with red come first.
  const lines = (axis, kind) => {
    const groups = [...groupBy(shown, (task) => valueOf(task, axis))];
    const isRed = ([, members]) => members.some((task) => task.verdict.red);
    const ordered = groups.length > PAGE[kind] ? [...groups.filter(isRed), ...groups.filter((g) => !isRed(g))] : groups;
    return paged(ordered, kind, $("grid-pages"), drawGrid);
  };
  const rows = lines(rowAxis, "rows"), columns = lines(columnAxis, "columns").map(([value]) => value);
  $("grid").className = rows.length <= 8 && columns.length <= 4 ? "roomy" : "";
  const head = element("tr", {}, element("td"), ...columns.map((value) => element("th", { scope: "col", title: value }, value)));
  $("grid").replaceChildren(head, ...rows.map(([row, members]) => {
    const cells = groupBy(members, (task) => valueOf(task, columnAxis));
    return element("tr", {}, element("th", { scope: "row", title: row }, row),
      ...columns.map((column) => element("td", {}, cells.has(column) ? cell(cells.get(column), `${row} ${column}`) : "")));
  }));
}

function cell(members, name) {
  const groups = [...groupBy(members, (task) => task.verdict)].sort(([a], [b]) => b.rank - a.rank);
  const [verdict, worst] = groups.find(([v]) => v.name !== "skip") ?? groups[0];
  const count = members.length === 1 ? "" : groups.length === 1 ? ` ${number(members.length)}` : ` ${number(worst.length)}/${number(members.length)}`;
  const title = `${name}: ${groups.map(([v, some]) => `${some.length} ${v.name}`).join(", ")}`;
  return element("button", { class: verdict.style, title, "aria-label": title, onclick: () => focusOn(members, name) }, SIGNS[verdict.name] + count);
}

function focusOn(members, name) {
  view.cell = members && { members, name };
  view.page.list = 0;
  drawList();
}

function drawList() {
  const members = view.cell?.members ?? shown;
  const weight = (task) => (task.verdict.name === "cancelled" ? 3 : task.change === "newly red" ? 0 : task.verdict.red ? 1 : task.verdict.name === "pass" ? 4 : 2);
  const ordered = [...groupBy(members, weight)].sort(([a], [b]) => a - b).flatMap(([, some]) => some);
  $("scope").replaceChildren(view.cell ? element("button", { onclick: () => focusOn(null) }, `${view.cell.name} ×`) : `${number(members.length)} shown`);
  $("list-pages").replaceChildren();
  const rows = paged(ordered, "list", $("list-pages"), drawList).map(row);
  $("list").replaceChildren(...rows);
  if (view.change === "gone") $("list").replaceChildren(element("pre", {}, data.gone.join("\n")));
  else if (rows.length && (rows.length === 1 || ordered[0].verdict.red)) rows[0].open = true;
}

function row(task) {
  const change = task.change && (task.before ? `${task.change}, was ${task.before.name}` : task.change);
  const facts = [task.cached ? "cached" : task.seconds ? duration(task.seconds) : "", task.reason].filter(Boolean).join(" · ");
  const summary = element("summary", {}, element("span", { class: `badge ${task.verdict.style}` }, label(task.verdict)),
    element("code", {}, task.id), change ? element("b", {}, change) : "", element("span", { class: "faint" }, facts));
  const fill = ({ target }) => {
    if (target.children.length > 1) return;
    const text = data.details[task.index] ?? "No output is in this page; `covey show` has it.";
    const style = (line) => ({ class: line[0] === "+" ? "plus" : line[0] === "-" ? "minus" : false });
    target.append(element("pre", {}, ...text.split("\n").map((line) => element("span", style(line), `${line}\n`))));
  };
  return element("details", { ontoggle: fill }, summary);
}

function drawPlot() {
  const metric = $("metric").value, [axis, seriesAxis] = [$("against").value, $("series").value];
  const visible = new Set(shown), isLog = $("logarithmic").checked;
  const reported = Object.hasOwn(data.metrics, metric) ? data.metrics[metric].map(([index, value]) => [tasks[index], value]) : tasks.map((task) => [task, task.seconds || null]);
  const points = reported.filter(([task, value]) => value !== null && visible.has(task) && !task.verdict.red && (!isLog || value > 0));
  let xs = [...groupBy(points, ([task]) => valueOf(task, axis)).keys()];
  if (xs.every((x) => x !== "" && Number.isFinite(Number(x)))) xs.sort((a, b) => a - b);
  const stride = Math.ceil(xs.length / 500);
  xs = xs.filter((_, index) => index % stride === 0);
  const series = [...groupBy(points, ([task]) => valueOf(task, seriesAxis))].slice(0, 8).map(([name, own]) => {
    const groups = groupBy(own, ([task]) => valueOf(task, axis));
    const mean = (group) => group.reduce((sum, [, value]) => sum + value / group.length, 0);
    return { name, means: xs.flatMap((x, at) => (groups.has(x) ? [[at, mean(groups.get(x))]] : [])) };
  });
  const scale = isLog ? Math.log10 : (y) => y, all = series.flatMap((one) => one.means.map(([, y]) => scale(y)));
  if (!all.length) return $("plot").replaceChildren(element("text", { x: 20, y: 40 }, "No green task that is shown has this metric."));
  const low = Math.min(...all), span = Math.max(...all) - low || Math.abs(low) || 1;
  const right = seriesAxis === NOTHING ? 690 : 590;
  const px = (at) => 80 + ((right - 80) * (xs.length > 1 ? at / (xs.length - 1) : 0.5));
  const py = (y) => 225 - (205 * (y - low)) / span;
  const short = (text) => (text.length > 16 ? `…${text.slice(-15)}` : text);
  const parts = [0, 1, 2, 3, 4].flatMap((step) => {
    const y = low + (span * step) / 4;
    return [element("line", { class: "rule", x1: 70, x2: right + 10, y1: py(y), y2: py(y) }),
      element("text", { x: 64, y: py(y) + 4, "text-anchor": "end" }, figure(isLog ? 10 ** y : y, span > Math.abs(low) / 10 || isLog ? 3 : 6))];
  });
  xs.forEach((x, at) => at % Math.ceil(xs.length / 6) || parts.push(element("text", { x: px(at), y: 250, "text-anchor": "middle" }, short(x))));
  series.forEach(({ name, means }, n) => {
    const colour = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#888", "#7b5ea7"][n], mark = "●■▲◆▼★✚✖"[n];
    const style = `fill:${colour}`;
    parts.push(element("polyline", { points: means.map(([at, y]) => `${px(at)},${py(scale(y))}`).join(" "), fill: "none", stroke: colour, "stroke-width": 1.5 }));
    for (const [at, y] of means) {
      parts.push(element("text", { class: "point", x: px(at), y: py(scale(y)) + 4, "text-anchor": "middle", style }, mark, element("title", {}, `${name} ${xs[at]}: ${figure(y)}`.trim())));
    }
    if (name) parts.push(element("text", { x: right + 22, y: 24 + 18 * n, style }, `${mark} ${short(name)}`));
  });
  $("plot").replaceChildren(...parts);
}

function drawTimeline() {
  const canvas = $("timeline"), pen = canvas.getContext("2d"), colours = getComputedStyle(document.body);
  const [bar, red, faint] = ["--bar", "--red", "--faint"].map((name) => colours.getPropertyValue(name));
  const lanes = data.attempts.reduce((most, [, slot]) => Math.max(most, slot + 1), 1);
  const end = data.attempts.reduce((most, [, , start, seconds]) => Math.max(most, start + seconds), 0.001);
  const lane = Math.max(2, Math.min(44, 230 / lanes)), width = canvas.clientWidth, left = 48, perSecond = (width - left) / end;
  canvas.width = width * devicePixelRatio;
  canvas.height = (lanes * lane + 22) * devicePixelRatio;
  pen.scale(devicePixelRatio, devicePixelRatio);
  const visible = new Set(shown);
  for (const isRed of [false, true]) {
    pen.fillStyle = isRed ? red : bar;
    for (const [index, slot, start, seconds, verdict] of data.attempts) {
      if (verdicts[verdict].red !== isRed) continue;
      const inset = lane * (isRed ? 0.04 : 0.26);
      pen.globalAlpha = visible.has(tasks[index]) ? 1 : 0.12;
      pen.fillRect(left + start * perSecond, slot * lane + inset, Math.max(isRed ? 2 : 0.3, seconds * perSecond - 1), lane - 2 * inset);
    }
  }
  Object.assign(pen, { globalAlpha: 1, fillStyle: faint, font: "12px system-ui, sans-serif" });
  for (let slot = 0; slot < lanes; slot += Math.ceil(14 / lane)) pen.fillText(`slot ${slot}`, 0, (slot + 0.5) * lane + 4);
  for (let step = 0; step <= 4; step++) {
    pen.textAlign = step === 0 ? "left" : step === 4 ? "right" : "center";
    pen.fillText(duration((end * step) / 4), left + ((width - left) * step) / 4, lanes * lane + 16);
  }
  const under = ({ offsetX, offsetY }) => tasks[data.attempts.find(([, slot, start, seconds]) =>
    slot === Math.floor(offsetY / lane) && offsetX >= left + start * perSecond && offsetX <= left + (start + seconds) * perSecond + 1)?.[0]];
  canvas.onmousemove = (event) => {
    const task = under(event);
    if (task) $("pointed").textContent = `${label(task.verdict)} ${task.id} ${duration(task.seconds)}`;
  };
  canvas.onclick = (event) => under(event) && focusOn([under(event)], under(event).id);
}

function refresh() {
  const words = $("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  shown = tasks.filter((task) => (!view.verdicts.size || view.verdicts.has(task.verdict)) && (!view.change || task.change === view.change)
    && words.every((word) => task.id.toLowerCase().includes(word) || task.reason.toLowerCase().includes(word)));
  drawFilters();
  drawGrid();
  focusOn(null);
  drawPlot();
  drawTimeline();
}

function drawFilters() {
  const toggle = (text, style, isOn, flip) => element("button", { class: style, "aria-pressed": String(isOn), onclick: () => { flip(); refresh(); } }, text);
  $("verdicts").replaceChildren(...[...groupBy(tasks, (task) => task.verdict)].sort(([a], [b]) => a.rank - b.rank).map(([verdict, some]) =>
    toggle(`${label(verdict)} ${number(some.length)}`, verdict.style, view.verdicts.has(verdict), () => view.verdicts.delete(verdict) || view.verdicts.add(verdict))));
  const changes = [...groupBy(tasks, (task) => task.change), ["gone", data.gone]].filter(([change, some]) => change && some.length);
  $("changes").hidden = !data.previous;
  $("changes").replaceChildren(element("span", { class: "faint" }, `Since run ${data.previous}:${changes.length ? "" : " no change"}`), ...changes.map(([change, some]) =>
    toggle(`${number(some.length)} ${change}`, false, view.change === change, () => { view.change = view.change === change ? null : change; })));
}

function start() {
  const outcome = { running: "is still running", died: "died", stopped: "ended early" }[data.state] ?? (data.ok ? "passed" : "failed");
  document.title = $("title").textContent = `Run ${data.run} ${outcome}`;
  $("title").className = data.ok ? "" : "red";
  $("facts").textContent = [`${number(tasks.length)} tasks`, data.seconds && duration(data.seconds), data.started, data.selection].filter(Boolean).join(" · ");
  $("title").hidden = $("facts").hidden = window !== top; // a server's page has its own
  $("warnings").append(...data.warnings.map((text) => element("li", {}, text)));

  const sizes = new Map([TASK, ...data.axes].map((axis) => [axis, groupBy(tasks, (task) => valueOf(task, axis)).size]));
  const bySize = [...sizes.keys()].filter((axis) => sizes.get(axis) > 1).sort((a, b) => sizes.get(b) - sizes.get(a));
  const offer = (id, choices, chosen, redraw) => {
    $(id).append(...choices.map((choice) => element("option", { selected: choice === chosen }, choice)));
    $(id).onchange = redraw;
  };
  const axes = [...sizes.keys(), NOTHING], [largest = TASK, second = NOTHING] = bySize;
  offer("rows", axes, largest, drawGrid);
  offer("columns", axes, second, drawGrid);
  offer("metric", [...new Set([...Object.keys(data.metrics), "seconds"])], null, drawPlot);
  offer("against", axes, largest, drawPlot);
  offer("series", axes, sizes.get(second) <= 8 ? second : NOTHING, drawPlot);
  $("logarithmic").onchange = drawPlot;
  $("search").oninput = refresh;
  addEventListener("resize", drawTimeline);
  refresh();
}

start();
