// A metric against the axes, and comparisons with their intervals. view/figures.py has worked out every figure.
const POINTS_LISTED = 20;
const SENSES = [["lowest", "the lowest"], ["highest", "the highest"]];
const OUTCOME_TONES = { worse: "red", failed: "red", better: "pass" };

const sense = () => chosen("best", SENSES.map(([name]) => name));

function SenseChoice() {
  return html`<${Choice} label="best is" name="best" value=${sense()} choices=${SENSES} />`;
}

function inNaturalOrder(values) {
  const areNumbers = values.every((text) => text.trim() && Number.isFinite(Number(text)));
  return areNumbers ? values.sort((a, b) => a - b) : values;
}

// Lays a plot's points out as lines. Of too many lines, it keeps the first and that of the best point.
function plotData(plot, xAxis, best, isLogarithmic) {
  const x = Math.max(0, plot.by.indexOf(xAxis));
  const hasNames = plot.points.some(([task]) => task !== plot.points[0][0]);
  const nameOf = ([task, values]) => [hasNames && task, values.length > 1 && `${plot.by[1 - x]}=${values[1 - x]}`].filter(Boolean).join(", ");
  const drawn = plot.points.filter(([, , mean]) => !isLogarithmic || mean > 0);
  const labels = inNaturalOrder([...new Set(drawn.map(([, values]) => values[x]))]);
  const places = new Map(labels.map((label, at) => [label, at]));
  const names = [...new Set(drawn.map(nameOf))];
  const kept = names.slice(0, MAX_LINES);
  const isBestDrawn = drawn.includes(best);
  if (isBestDrawn && !kept.includes(nameOf(best))) kept[MAX_LINES - 1] = nameOf(best);
  const lines = new Map(kept.map((name) => [name, { name, ys: labels.map(() => null), points: [] }]));
  for (const point of drawn) {
    const line = lines.get(nameOf(point));
    if (!line) continue;
    line.ys[places.get(point[1][x])] = point[2];
    line.points[places.get(point[1][x])] = point;
  }
  for (const line of lines.values()) line.isSparse = line.points.filter(Boolean).length <= 150;
  return {
    xs: [...labels.keys()], labels, lines: [...lines.values()], height: 360, isLogarithmic,
    best: isBestDrawn ? [kept.indexOf(nameOf(best)), places.get(best[1][x])] : null,
    linesLeftOut: names.length - kept.length, notPositive: plot.points.length - drawn.length,
  };
}

function MetricPlot({ plot, xAxis }) {
  const best = plot.points[plot.best[sense()].point];
  const isLogarithmic = params.get("scale") === "log";
  const data = useMemo(() => plot.by.length > 0 && plotData(plot, xAxis, best, isLogarithmic), [plot, xAxis, best, isLogarithmic]);
  const taskOf = (point) => point[sense() === "lowest" ? 6 : 7];
  const nameOf = ([task, values]) => values.map((value, at) => `${plot.by[at]}=${value}`).join(", ") || task;
  const describe = (line, index) => {
    const point = data.lines[line].points[index];
    const [task, , , text, passed, failed] = point;
    return `${task}, ${nameOf(point)}: ${text}${passed > 1 ? `, the mean of ${passed} tasks` : ""}${failed ? `; ${failed} more failed` : ""}`;
  };
  const ranked = useMemo(() => plot.points.toSorted((a, b) => (sense() === "lowest" ? a[2] - b[2] : b[2] - a[2])), [plot, sense()]);
  const page = pageOf("inner", ranked.length, POINTS_LISTED);
  const areMeans = plot.points.some(([, , , , passed]) => passed > 1);
  const rows = ranked.slice(page.from, page.to).map((point) => [taskOf(point), [
    html`<${Link} to=${{ id: taskOf(point), inner: null }}>${nameOf(point)}<//> ${point === best && html`<span class="badge pass">best</span>`}`,
    point[0], point[3], number(point[4]), point[5] > 0 && number(point[5]),
  ]]);
  const label = `${plot.metric} against ${xAxis}. ${areMeans ? "A point is a mean, and opens the best of its tasks." : "A point opens its task."}`;
  const onOpen = (line, index) => go(addressWith({ id: taskOf(data.lines[line].points[index]), inner: null }));
  return html`
    <p id="best"><b>${plot.best[sense()].lines.join(". ") || `No task has passed with ${plot.metric}.`}</b></p>
    ${data?.lines?.length > 0 && html`<${Plot} data=${data} label=${label} describe=${describe} onOpen=${onOpen} />`}
    <div class="faint" id="not-drawn">
      ${data?.linesLeftOut > 0 && html`<p>Not drawn: ${counted(data.linesLeftOut, "more line")}. The table has every point.</p>`}
      ${data?.notPositive > 0 && html`<p>Not drawn on a log scale: ${counted(data.notPositive, "point")} at or below 0.</p>`}
      ${plot.left_out > 0 && html`<p>Left out as not passed or not finite: ${counted(plot.left_out, "task")}.</p>`}
      ${plot.failed_points > 0 && html`<p>Missing, since no task has passed there: ${counted(plot.failed_points, "point")}.</p>`}
    </div>
    ${rows.length > 0 && html`<${Table} heads=${["point", "task", `${areMeans ? "mean " : ""}${plot.metric}`, "passed", "failed"]} rows=${rows} />`}
    <${Pager} page=${page} noun="points" />`;
}

function Metrics() {
  const { plots, heading } = overview();
  const axesOf = new Map(overview().metrics);
  const metrics = [...axesOf.keys()];
  const metric = chosen("metric", metrics);
  const axes = axesOf.get(metric);
  const likeliest = plots.find(([own, by]) => own === metric && by.length)?.[1] ?? [];
  const xAxis = chosen("x", axes, likeliest[0] ?? axes[0]);
  const others = [NO_AXIS, ...axes.filter((axis) => axis !== xAxis)];
  const lineAxis = chosen("lines", others, params.has("x") ? NO_AXIS : likeliest[1] ?? NO_AXIS);
  const by = [xAxis, lineAxis].filter((axis) => axis && axis !== NO_AXIS);
  const partFor = (wanted) => {
    const index = plots.findIndex(([own, ownBy]) => own === metric && ownBy.length === wanted.length && wanted.every((axis) => ownBy.includes(axis)));
    return index < 0 ? null : site.part(`plot-${index}`);
  };
  const plot = partFor(by);
  const bestTask = by.length > 0 && partFor([])?.best[sense()];
  const command = `covey report ${heading.number} --metric ${metric}${by.length ? ` --by ${by.join(",")}` : ""}`;
  const controls = html`
    <${Choice} label="metric" name="metric" value=${metric} choices=${metrics} />
    ${xAxis && html`<${Choice} label="against" name="x" value=${xAxis} choices=${axes} also=${{ lines: lineAxis }} />`}
    ${axes.length > 1 && html`<${Choice} label="a line for each" name="lines" value=${lineAxis} choices=${others} />`}
    <${SenseChoice} />
    ${xAxis && html`<${Choice} label="scale" name="scale" value=${chosen("scale", ["", "log"])} choices=${[["", "linear"], "log"]} />`}`;
  return html`<${Card} id="metrics" title="Metrics" controls=${controls}>
    ${bestTask?.id && bestTask.lines.join() !== plot?.best[sense()].lines.join()
      && html`<p id="best-task">Over all axes: <${Link} to=${{ id: bestTask.id }}>${bestTask.lines.join(". ")}<//></p>`}
    ${plot === undefined && html`<${Loading} />`}
    ${plot === null && html`<p>The run is too large for this page to have that plot. <code>${command}</code> prints its table.</p>`}
    ${plot && html`<${MetricPlot} plot=${plot} xAxis=${xAxis} />`}
  <//>`;
}

// A ratio and its interval on a log scale from 1 / reach to reach.
function Interval({ ratio, interval, reach, tone }) {
  const x = (value) => 80 + (74 * Math.log(value)) / Math.log(reach);
  return html`<svg class="interval is-${tone}" viewBox="0 0 160 16" aria-hidden="true">
    <path class="one" d="M80 0V16" />
    ${interval && html`<path d="M${x(interval[0])} 4V12M${x(interval[0])} 8H${x(interval[1])}M${x(interval[1])} 4V12" />`}
    <circle cx=${x(ratio)} cy="8" r="3" />
  </svg>`;
}

function Comparison({ found }) {
  const cells = found.rows[sense()];
  const ends = cells.flatMap(([, , , ratio, interval]) => interval ?? [ratio ?? 1]);
  const reach = Math.max(1.05, ...ends, ...ends.map((end) => 1 / end));
  const rows = cells.map(([outcome, [id, ...figures], failures, ratio, interval]) => {
    const tone = OUTCOME_TONES[outcome] ?? "mild";
    const drawing = ratio && html`<${Interval} ratio=${ratio} interval=${interval} reach=${reach} tone=${tone} />`;
    return [id, [html`<code>${id}</code>`, ...figures, drawing, html`<span class="badge ${tone}">${outcome}</span>${failures}`]];
  });
  return html`
    <${Lines} lines=${found.lines[sense()]} />
    <${Table} heads=${[...found.heads, `${(1 / reach).toFixed(2)} to ${reach.toFixed(2)}`, "outcome"]} rows=${rows} />
    ${found.left_out > 0 && html`<p class="faint">and ${number(found.left_out)} more, with less of a change</p>`}
    <${Command} label="the command" text=${found.command + (sense() === "highest" ? " --maximize" : "")} />`;
}

function Comparisons() {
  const { comparisons, has_turns: hasTurns, not_compared: leftOut } = overview();
  const title = chosen("comparison", comparisons);
  const found = title && site.part(`comparison-${comparisons.indexOf(title)}`);
  const controls = title && html`<${Choice} label="compare" name="comparison" value=${title} choices=${comparisons} /><${SenseChoice} />`;
  return html`<${Card} id="comparisons" title="Comparisons" controls=${controls}>
    ${!hasTurns && html`<p>A comparison needs several samples of each task, as from <code>covey run --repeat 15</code>.</p>`}
    ${hasTurns && !title && !leftOut && html`<p>There is no earlier run and no axis with a few values to compare.</p>`}
    ${title && (found ? html`<${Comparison} found=${found} />` : html`<${Loading} />`)}
    ${leftOut > 0 && html`<p class="faint">This page lacks ${counted(leftOut, "comparison")}; <code>covey compare</code> makes any.</p>`}
  <//>`;
}
