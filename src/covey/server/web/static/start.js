// Starts the page that the server has named.
start({
  isServed: true,
  path: pageData.kind === "run" ? `/runs/${pageData.number}` : location.pathname,
  root: { runs: RunsPage, workers: WorkersPage, run: ServedRunPage }[pageData.kind],
  part: servedPart,
  entry: servedEntry,
});
