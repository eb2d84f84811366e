// What every page needs: the address, formats, and small components.
// A task's text reaches the page only as a child or an attribute of a template, never as markup.
const { h, render } = preact;
const { useEffect, useLayoutEffect, useMemo, useRef, useState } = preactHooks;
const html = htm.bind(h);

// The script that starts the page fills this in. On a server, `part` and `entry` give undefined until they have loaded.
const site = { isServed: false, path: "", root: null, part: null, entry: null };

function redraw() {
  render(h(site.root), document.getElementById("page"));
}

function start(settings) {
  Object.assign(site, settings);
  addEventListener("popstate", onAddressChanged);
  onAddressChanged();
}

// The address holds the whole view: in its query on a server, and after its # in a file.
let params = new URLSearchParams();
const FILTERS = ["q", "verdict", "change", "cause", "where", "in", "cases"];

function onAddressChanged() {
  params = new URLSearchParams((site.isServed ? location.search : location.hash).slice(1));
  redraw();
}

// Returns the address with some parameters changed. An empty value removes one, and a list repeats it.
function addressWith(changes, isFresh = false) {
  const next = new URLSearchParams(isFresh ? "" : params);
  if ([...FILTERS, "sort"].some((name) => name in changes)) next.delete("page");
  for (const [name, value] of Object.entries(changes)) {
    next.delete(name);
    for (const each of [value].flat().filter(Boolean)) next.append(name, each);
  }
  if (!site.isServed) return `#${next}`;
  return next.size ? `${site.path}?${next}` : site.path;
}

function go(address, replaces = false) {
  history[replaces ? "replaceState" : "pushState"](null, "", address);
  onAddressChanged();
}

function Link({ to, fresh, children, ...attributes }) {
  const address = addressWith(to, fresh);
  const onClick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
    event.preventDefault();
    go(address);
  };
  return html`<a href=${address} onClick=${onClick} ...${attributes}>${children}</a>`;
}

// A list of choices for one parameter. Each is a value, or a value and its text.
function Choice({ label, name, choices, value, also = {} }) {
  const pairs = choices.map((choice) => (Array.isArray(choice) ? choice : [choice, choice]));
  return html`<label>${label} <select value=${value} onChange=${(event) => go(addressWith({ [name]: event.target.value, ...also }))}>
    ${pairs.map(([own, text]) => html`<option key=${own} value=${own}>${text}</option>`)}
  </select></label>`;
}

// A field for one parameter. Only its first letter makes a step for the Back button.
function TextField({ name, also = {}, ...attributes }) {
  const onInput = (event) => {
    const isSameView = params.has(name) && Object.keys(also).every((other) => !params.has(other));
    go(addressWith({ [name]: event.target.value, ...also }), isSameView);
  };
  return html`<input type="search" value=${params.get(name) ?? ""} onInput=${onInput} ...${attributes} />`;
}

// Returns the parameter's value if it is among the choices.
function chosen(name, choices, otherwise = choices[0]) {
  return choices.includes(params.get(name)) ? params.get(name) : otherwise;
}

function pageOf(name, total, size) {
  const last = Math.max(0, Math.ceil(total / size) - 1);
  const index = Math.min(Math.max(parseInt(params.get(name)) || 0, 0), last);
  return { name, total, index, last, from: index * size, to: Math.min(total, (index + 1) * size) };
}

function Pager({ page, noun, onTurn }) {
  if (!page.last) return null;
  const button = (text, word, index) => {
    const isOff = index < 0 || index > page.last; // `disabled` would drop the focus
    const onClick = () => {
      if (isOff) return;
      go(addressWith({ [page.name]: index }));
      onTurn?.();
    };
    return html`<button aria-label="${word} ${noun}" aria-disabled=${isOff} onClick=${onClick}>${text}</button>`;
  };
  return html`<span class="pager">
    ${button("‹", "Previous", page.index - 1)}
    <span>${noun} ${number(page.from + 1)}–${number(page.to)} of ${number(page.total)}</span>
    ${button("›", "Next", page.index + 1)}
  </span>`;
}

function useWidth(ref) {
  const [width, setWidth] = useState(0);
  useLayoutEffect(() => {
    const element = ref.current;
    const observer = new ResizeObserver(() => requestAnimationFrame(() => setWidth(element.clientWidth)));
    observer.observe(element);
    setWidth(element.clientWidth);
    return () => observer.disconnect();
  }, []);
  return width;
}

const darkness = matchMedia("(prefers-color-scheme: dark)");
darkness.addEventListener("change", redraw);

// Returns a colour of the style sheet, for a canvas.
function colour(name) {
  return getComputedStyle(document.body).getPropertyValue(`--${name}`);
}

const number = (value) => value.toLocaleString("en");
const counted = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
const localTime = (seconds) => new Date(seconds * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);

function duration(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)}ms`;
  if (seconds < 60) return `${Number(seconds.toFixed(1))}s`;
  const minutes = Math.floor(Math.round(seconds) / 60);
  const padded = (value) => String(value % 60).padStart(2, "0");
  return minutes < 60 ? `${minutes}m${padded(Math.round(seconds))}s` : `${Math.floor(minutes / 60)}h${padded(minutes)}m`;
}

const SIGNS = {
  pass: "✓", flaky: "≈", xfail: "○", skip: "–", quarantined: "Q", xpass: "↑", new: "+", near: "~",
  fail: "✗", timeout: "T", error: "!", blocked: "■", cancelled: "∅",
};
const RED = new Set(VERDICTS.filter((verdict) => verdict.isRed).map((verdict) => verdict.name));

function toneOf(verdict) {
  if (RED.has(verdict)) return "red";
  return verdict === "pass" ? "pass" : "mild";
}

function Badge({ verdict }) {
  return html`<span class="badge ${toneOf(verdict)}"><span aria-hidden="true">${SIGNS[verdict] && `${SIGNS[verdict]} `}</span>${verdict}</span>`;
}

function Card({ id, title, controls, children }) {
  return html`<section class="card" id=${id}>
    <div class="controls"><h2>${title}</h2>${controls}</div>
    ${children}
  </section>`;
}

// Lines as the terminal prints them.
function Lines({ lines }) {
  return lines.length > 0 && html`<p class="lines">${lines.join("\n")}</p>`;
}

function Loading() {
  return html`<p class="faint loading" role="status">Loading…</p>`;
}

// A table whose rows become blocks on a phone. Each row is a key and its cells; a column without any text is left out.
function Table({ heads, rows, class: kind = "" }) {
  const columns = [...heads.keys()].filter((at) => rows.some(([, cells]) => cells[at]));
  return html`<table class="table ${kind}">
    <thead><tr>${columns.map((at) => html`<th scope="col">${heads[at]}</th>`)}</tr></thead>
    <tbody>
      ${rows.map(([key, cells]) => html`<tr key=${key}>${columns.map((at) => html`<td data-head=${heads[at]}>${cells[at]}</td>`)}</tr>`)}
    </tbody>
  </table>`;
}

function Command({ label, text }) {
  const code = useRef();
  const [copied, setCopied] = useState(null);
  const copy = () => {
    getSelection().selectAllChildren(code.current); // a page without TLS may not write to the clipboard
    navigator.clipboard?.writeText(text).then(() => setCopied(text), () => {});
  };
  return html`<div class="command">
    <code ref=${code}>${text}</code>
    <button onClick=${copy} aria-label="Copy ${label}">${copied === text ? "Copied" : "Copy"}</button>
  </div>`;
}
