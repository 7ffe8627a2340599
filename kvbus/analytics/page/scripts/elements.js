// Builds the page's elements. A string always becomes a text node, so no name is ever read as markup.

const DATA = JSON.parse(document.getElementById("data").textContent);

function byId(id) {
  return document.getElementById(id);
}

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.flat().filter(Boolean));
  return made;
}

// What has not changed is left alone, so that the reader keeps any text that they have selected.
function fill(id, ...children) {
  const target = byId(id);
  const filled = target.cloneNode(false);
  filled.append(...children.flat().filter(Boolean));
  if (!filled.isEqualNode(target)) target.replaceChildren(...filled.childNodes);
}

// <bdi> keeps a name's writing direction from reordering what stands beside it.
const nameOf = (text) => element("bdi", "name", text);
const detail = (...text) => element("p", "detail", ...text);
const empty = (text) => element("p", "empty", text);
const badge = (tone, text) => element("span", `badge ${tone}`, text);

function headline(title, figure, unit, about) {
  const shown = element("p", "figure", figure, unit && element("small", "", ` ${unit}`));
  return element("div", "card", element("h2", "", title), shown, detail(about));
}

// Each segment is a share from 0 to 1, and the name of its colour in the style sheet.
function meter(...segments) {
  const parts = segments.map(([share, colour]) => {
    const part = coloured("", colour);
    part.style.width = `${(100 * share).toFixed(1)}%`;
    return part;
  });
  return element("div", "meter", parts);
}

function coloured(className, colour) {
  const made = element("span", className);
  made.style.background = `var(--${colour})`;
  return made;
}

// A column has a `title`, a function that gives a row's `cell`, and perhaps `isNumber`.
function table(columns, rows) {
  const classOf = (column) => (column.isNumber ? "number" : "");
  const cellOf = (column, row) => {
    const cell = element("td", classOf(column), column.cell(row));
    cell.dataset.column = column.title;
    return cell;
  };
  const head = element("tr", "", columns.map((column) => element("th", classOf(column), column.title)));
  const body = rows.map((row) => element("tr", "", columns.map((column) => cellOf(column, row))));
  return element("table", "", element("thead", "", head), element("tbody", "", body));
}

// The rows of a table, from an object of totals by name.
function named(totalsByName) {
  return Object.entries(totalsByName).map(([name, totals]) => ({ ...totals, name }));
}

// A note has the names of fields and causes between backticks.
function showNotes(notes) {
  const parts = (note) => note.split("`").map((text, index) => (index % 2 ? element("code", "", text) : text));
  fill("notes", notes.map((note) => element("li", "", parts(note))));
}

function accuracyOf(worker) {
  const tone = worker.accuracy === "exact" ? "good" : "warn";
  return [badge(tone, worker.accuracy), ...(worker.reasons ?? []).map((reason) => detail(reason))];
}
