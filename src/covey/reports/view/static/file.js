// Starts the view in an HTML file, which holds all its parts. Each is parsed when it is first needed.
const parsedParts = new Map();

function partInFile(name) {
  if (!parsedParts.has(name)) parsedParts.set(name, JSON.parse(document.getElementById(`part-${name}`).textContent));
  return parsedParts.get(name);
}

function entryInFile(id) {
  const entries = partInFile("entries");
  const found = Object.hasOwn(entries, id) ? entries[id] : null;
  return typeof found === "string" ? entries[found] : found;
}

function FilePage() {
  return html`<${RunHeading} heading=${overview().heading} /><${RunView} maySeeEarlier=${overview().flaky.conclusion !== null} />`;
}

start({ root: FilePage, part: partInFile, entry: entryInFile });
