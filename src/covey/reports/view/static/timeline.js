// Each slot's attempts over time.
const GAP_WIDTH = 16;
const RED_REACH = 4; // pixels, within which a red attempt is pointed at before any other
const TIME_AXIS_HEIGHT = 22;

// Returns the attempts of each lane, and the stretches of time between long pauses, such as that before a resume.
function timelineOf(tasks) {
  const slots = Object.keys(tasks.lanes).map(Number).sort((a, b) => a - b);
  const lanes = new Map(slots.map((slot) => [slot, []]));
  const all = tasks.rows.flatMap((row) => row.attempts.map(([slot, from, seconds, verdict, attempt]) => (
    { row, slot, from, to: from + seconds, verdict: VERDICTS[verdict].name, attempt })));
  const busy = [];
  for (const bar of all.sort((a, b) => a.from - b.from)) {
    lanes.get(bar.slot).push(bar);
    if (busy.length && bar.from <= busy.at(-1).to) busy.at(-1).to = Math.max(busy.at(-1).to, bar.to);
    else busy.push({ from: bar.from, to: bar.to });
  }
  const longPause = Math.max(1, busy.reduce((sum, { from, to }) => sum + to - from, 0) / 5);
  const stretches = [];
  for (const span of busy) {
    if (stretches.length && span.from - stretches.at(-1).to < longPause) stretches.at(-1).to = span.to;
    else stretches.push(span);
  }
  return { slots, lanes, stretches };
}

function timelineLayout({ slots, stretches }, names, width) {
  const left = Math.min(width / 3, 10 + LETTER_WIDTH * names.reduce((most, name) => Math.max(most, name.length), 0));
  const seconds = stretches.reduce((sum, { from, to }) => sum + to - from, 0) || 0.001;
  const perSecond = Math.max(1, width - left - 4 - GAP_WIDTH * (stretches.length - 1)) / seconds;
  let next = left;
  const placed = stretches.map((stretch) => {
    const start = next;
    next += (stretch.to - stretch.from) * perSecond + GAP_WIDTH;
    return { ...stretch, start, end: next - GAP_WIDTH };
  });
  const x = (time) => {
    const stretch = placed.findLast(({ from }) => from <= time);
    return stretch.start + (time - stretch.from) * perSecond;
  };
  return { left, placed, perSecond, x, lane: Math.max(2, Math.min(40, 520 / slots.length)) };
}

function drawTimeline(canvas, { slots, lanes }, layout, names, shown, width) {
  const { left, placed, perSecond, x, lane } = layout;
  const bottom = slots.length * lane;
  const pen = canvas.getContext("2d");
  canvas.width = width * devicePixelRatio;
  canvas.height = (bottom + TIME_AXIS_HEIGHT) * devicePixelRatio;
  pen.scale(devicePixelRatio, devicePixelRatio);
  for (const isRed of [false, true]) {
    pen.fillStyle = colour(isRed ? "red" : "bar");
    const inset = lane * (isRed ? 0.06 : 0.26);
    slots.forEach((slot, at) => {
      for (const bar of lanes.get(slot)) {
        if (RED.has(bar.verdict) !== isRed) continue;
        pen.globalAlpha = shown.has(bar.row) ? 1 : 0.12;
        pen.fillRect(x(bar.from), at * lane + inset, Math.max(isRed ? 3 : 0.4, x(bar.to) - x(bar.from) - 1), lane - 2 * inset);
      }
    });
  }
  Object.assign(pen, { globalAlpha: 1, fillStyle: colour("faint"), font: PLOT_FONT });
  for (let at = 0; at < slots.length; at += Math.ceil(14 / lane)) pen.fillText(names[at], 0, (at + 0.5) * lane + 4, left - 6);
  for (const { from, start, end } of placed) {
    for (let at = start; at === start || at < end - 50; at += 110) {
      if (end - start > 30) pen.fillText(duration(Math.max(0, from + (at - start) / perSecond)), at + 3, bottom + 16);
      pen.fillRect(at, bottom + 2, 1, 14);
    }
    if (start > left) for (let y = 0; y < bottom; y += 8) pen.fillRect(start - GAP_WIDTH / 2, y, 1, 4);
  }
}

function TimelineCanvas({ tasks }) {
  const canvas = useRef();
  const width = useWidth(canvas);
  const [pointed, setPointed] = useState(null);
  const timeline = useMemo(() => timelineOf(tasks), [tasks]);
  const hasWorkers = new Set(Object.values(tasks.lanes)).size > 1;
  const names = timeline.slots.map((slot) => `${hasWorkers ? tasks.lanes[slot] : "slot"} ${slot}`);
  const layout = useMemo(() => timelineLayout(timeline, names, width), [timeline, width]);
  useEffect(() => {
    if (width) drawTimeline(canvas.current, timeline, layout, names, new Set(inCell(filtered(tasks.rows), tasks.axes)), width);
  }, [layout, String(params), darkness.matches]);
  const under = ({ offsetX, offsetY }) => {
    const bars = timeline.lanes.get(timeline.slots[Math.floor(offsetY / layout.lane)]) ?? [];
    const distance = (bar) => Math.max(0, layout.x(bar.from) - offsetX, offsetX - layout.x(bar.to));
    const near = bars.filter((bar) => distance(bar) <= RED_REACH).sort((a, b) => distance(a) - distance(b));
    const isWide = near.length > 0 && !distance(near[0]) && layout.x(near[0].to) - layout.x(near[0].from) > 2 * RED_REACH;
    const isInside = isWide && Math.abs((offsetY / layout.lane) % 1 - 0.5) < 0.24;
    return (isInside ? near[0] : near.find((bar) => RED.has(bar.verdict))) ?? near[0];
  };
  const onClick = (event) => under(event) && go(addressWith({ id: under(event).row.id }));
  const pauses = layout.placed.slice(1).map((stretch, at) => duration(stretch.from - layout.placed[at].to));
  return html`
    <canvas id="timeline" ref=${canvas} role="img" aria-label="The attempts in each slot over time"
      style=${{ height: `${timeline.slots.length * layout.lane + TIME_AXIS_HEIGHT}px` }}
      onMouseMove=${(event) => setPointed(under(event))} onClick=${onClick}></canvas>
    <p class="pointed">${pointed
      ? `${pointed.verdict} in ${duration(pointed.to - pointed.from)}, attempt ${pointed.attempt} of ${pointed.row.label}`
      : "Red attempts stand taller. A bar opens its task."}</p>
    ${pauses.length > 0 && html`<p class="faint" id="pauses">A dashed line stands for a time in which nothing ran: ${pauses.join(", ")}.</p>`}`;
}

function Timeline() {
  const { has_timeline: hasTimeline } = overview();
  const tasks = hasTimeline && table("tasks");
  const controls = html`<${Link} to=${{ tab: null, sort: "time" }}>List the longest tasks<//>`;
  return html`<${Card} id="time" title="Timeline" controls=${controls}>
    ${!hasTimeline && html`<p>The run is too large for this page to draw. Perfetto opens what <code>--trace</code> writes.</p>`}
    ${hasTimeline && !tasks && html`<${Loading} />`}
    ${tasks && (Object.keys(tasks.lanes).length ? html`<${TimelineCanvas} tasks=${tasks} />` : html`<p>No task has taken a slot in this run.</p>`)}
  <//>`;
}
