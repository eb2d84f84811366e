"use strict";
// Asks for the page again, and swaps the parts that have changed. The server has escaped every value in them.
const EVERY = 1000, REPORT_EVERY = 5000;
let reportLoaded = Date.now();

async function refresh() {
  const answer = await fetch(location.href, { redirect: "manual" });
  if (answer.status === 429 || answer.status >= 500) throw new Error(answer.statusText);
  if (!answer.ok) return location.reload();
  const fresh = new DOMParser().parseFromString(await answer.text(), "text/html");
  document.title = fresh.title;
  for (const part of document.querySelectorAll("[data-live]")) {
    const next = fresh.getElementById(part.id);
    if (next && next.innerHTML !== part.innerHTML) part.replaceWith(next);
  }
  const report = document.getElementById("report"), shows = fresh.getElementById("report")?.dataset.shows;
  // Not under the hands of someone who is filtering it.
  if (report && shows && document.activeElement !== report && Date.now() > reportLoaded + REPORT_EVERY
      && (shows !== report.dataset.shows || shows.startsWith("running"))) {
    report.dataset.shows = shows;
    report.contentWindow.location.replace(report.src);
    reportLoaded = Date.now();
  }
}

async function keepFresh() {
  if (!document.hidden) {
    document.getElementById("connection").hidden = await refresh().then(() => true, () => false);
  }
  setTimeout(keepFresh, EVERY);
}

if (document.querySelector("[data-live]")) setTimeout(keepFresh, EVERY);
