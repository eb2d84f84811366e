// A line plot, drawn by uPlot.
const LINE_COLOURS = ["#2b8cd0", "#d55e00", "#009e73", "#cc79a7", "#c98a00", "#8c6bd6", "#888", "#3bb3c3"];
const LINE_DASHES = [[], [7, 4], [2, 3]];
const MAX_LINES = LINE_COLOURS.length * LINE_DASHES.length;
const PLOT_FONT = "12px system-ui, sans-serif";
const LETTER_WIDTH = 7;
const MAX_LABEL = 18;
const MIN_LABEL_GAP = 16;

// Returns the values with the fewest digits that tell them apart.
function distinctLabels(values) {
  const largest = Math.max(...values.map((value) => Math.abs(value ?? 0)));
  const notation = largest >= 1e13 || (largest > 0 && largest < 1e-4) ? "scientific" : "standard";
  const span = Math.max(...values) - Math.min(...values) || largest;
  let digits = 3;
  while (digits < 15 && values.some((value) => value !== null && Math.abs(value.toPrecision(digits) - value) > span / 1000)) digits++;
  return values.map((value) => value?.toLocaleString("en", { notation, maximumSignificantDigits: digits }) ?? "");
}

// Returns the axis for values that are not numbers, and which share of them gets a label.
function categoryAxis(labels, width) {
  const room = (width - 90) / labels.length;
  const stride = Math.ceil(MIN_LABEL_GAP / room);
  const short = labels.map((text) => (text.length > MAX_LABEL ? `…${text.slice(1 - MAX_LABEL)}` : text));
  const longest = LETTER_WIDTH * short.reduce((most, text) => Math.max(most, text.length), 0);
  const isUpright = longest + 8 > room * stride;
  const splits = [...labels.keys()].filter((at) => at % stride === 0);
  const axis = { splits: () => splits, values: () => splits.map((at) => short[at]), rotate: isUpright ? -90 : 0, size: isUpright ? longest + 22 : 32 };
  return { axis, stride };
}

function lineStyle(index) {
  return { stroke: LINE_COLOURS[index % LINE_COLOURS.length], dash: LINE_DASHES[Math.floor(index / LINE_COLOURS.length)] };
}

function plotOptions({ xs, labels, lines, isLogarithmic, height }, width) {
  const axis = { stroke: colour("faint"), font: PLOT_FONT, grid: { stroke: colour("line"), width: 1 }, ticks: { show: false } };
  const wholeNumbers = { incrs: [...Array(13).keys()].flatMap((power) => [1, 2, 5].map((step) => step * 10 ** power)), size: 32 };
  const ySize = (plot, values) => 18 + LETTER_WIDTH * Math.max(2, ...(values ?? []).map((text) => text.length));
  // uPlot's own range takes values that differ only in a late digit for equal.
  const yRange = (plot, low, high) => {
    const margin = (high - low || Math.abs(low) || 1) / 10;
    return [low - margin, high + margin];
  };
  return {
    width,
    height,
    legend: { show: false },
    cursor: { drag: { x: false, y: false }, y: false },
    scales: {
      x: { time: false, range: labels ? [-0.5, labels.length - 0.5] : undefined },
      y: isLogarithmic ? { distr: 3 } : { range: yRange },
    },
    axes: [
      { ...axis, ...(labels ? categoryAxis(labels, width).axis : wholeNumbers) },
      { ...axis, size: ySize, values: (plot, values) => distinctLabels(values) },
    ],
    series: [{}, ...lines.map((line, index) => {
      const style = lineStyle(index);
      return { ...style, width: 1.5, spanGaps: true, points: { show: xs.length <= 150 || line.isSparse, size: 6, fill: style.stroke } };
    })],
  };
}

// `data` has xs, lines of {name, ys}, a height, and perhaps `labels` for the xs and a `best` of [line, index].
// The plot is made anew whenever `data` is another object.
function Plot({ data, label, describe, onOpen }) {
  const holder = useRef();
  const width = useWidth(holder);
  const [pointed, setPointed] = useState(null);
  const [ring, setRing] = useState(null);
  useEffect(() => {
    if (!width) return undefined;
    const nearest = (plot) => {
      const { idx, top } = plot.cursor;
      const distance = (line) => Math.abs(plot.valToPos(data.lines[line].ys[idx], "y") - top);
      const present = [...data.lines.keys()].filter((line) => (data.lines[line].ys[idx] ?? null) !== null);
      return present.length ? { data, line: present.sort((a, b) => distance(a) - distance(b))[0], index: idx } : null;
    };
    const placeRing = (plot) => {
      const [line, index] = data.best ?? [];
      const place = (value, scale) => plot.valToPos(value, scale, true) / uPlot.pxRatio;
      setRing(data.best && { left: place(data.xs[index], "x"), top: place(data.lines[line].ys[index], "y") });
    };
    const hooks = { setCursor: [(plot) => setPointed(nearest(plot))], draw: [placeRing] };
    const plot = new uPlot({ ...plotOptions(data, width), hooks }, [data.xs, ...data.lines.map((line) => line.ys)], holder.current);
    plot.over.addEventListener("click", () => {
      const point = nearest(plot);
      if (point) onOpen?.(point.line, point.index);
    });
    return () => plot.destroy();
  }, [data, width, darkness.matches]);
  const stride = data.labels && width ? categoryAxis(data.labels, width).stride : 1;
  return html`<div class="plot ${onOpen ? "opens" : ""}">
    <div class="canvas" style=${{ height: `${data.height}px` }}>
      <div ref=${holder} role="img" aria-label=${label}></div>
      ${ring && html`<span class="ring" style=${{ left: `${ring.left}px`, top: `${ring.top}px` }}><span>best</span></span>`}
    </div>
    <p class="pointed">${pointed?.data === data ? describe(pointed.line, pointed.index) : label}</p>
    ${stride > 1 && html`<p class="faint">All ${number(data.xs.length)} values are drawn, and one in ${stride} has a label.</p>`}
    ${data.lines[0].name && html`<ul class="legend">${data.lines.map((line, index) => html`<li>
      <svg width="26" height="8" aria-hidden="true">
        <path d="M0 4H26" stroke=${lineStyle(index).stroke} stroke-width="2.5" stroke-dasharray=${lineStyle(index).dash.join(" ")} />
      </svg> ${line.name}
    </li>`)}</ul>`}
  </div>`;
}

// One metric against a whole number, such as its step or its run.
function Curve({ name, points, noun, children }) {
  const data = useMemo(() => ({ xs: points.map(([x]) => x), lines: [{ ys: points.map(([, y]) => y) }], height: 170 }), [JSON.stringify(points)]);
  const notFinite = points.filter(([, y]) => y === null).length;
  const describe = (line, index) => `${noun} ${number(data.xs[index])}: ${name} ${Number(data.lines[0].ys[index].toPrecision(7))}`;
  const last = points.findLastIndex(([, y]) => y !== null);
  return html`<figure class="curve">
    <figcaption>${name}</figcaption>
    ${last >= 0 && html`<${Plot} data=${data} label=${describe(0, last)} describe=${describe} />`}
    ${notFinite > 0 && html`<p class="problem">Not drawn, since not finite: ${counted(notFinite, "value")}</p>`}
    ${children}
  </figure>`;
}
