"use strict";
// Every text from the results reaches the page through textContent, and never as markup.

const PAGE = 50;
const narrow = matchMedia("(max-width: 640px)");
const tight = matchMedia("(max-width: 1100px)");
const byId = (id) => document.getElementById(id);

// As a script with an address, the library is parsed on another thread.
async function loadPlotly() {
  const packed = atob(byId("plotly").textContent);
  const bytes = new Uint8Array(packed.length);
  for (let at = 0; at < packed.length; at++) bytes[at] = packed.charCodeAt(at);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  const source = await new Response(stream, { headers: { "Content-Type": "text/javascript;charset=utf-8" } }).blob();
  await new Promise((onload) => {
    document.head.append(Object.assign(document.createElement("script"), { src: URL.createObjectURL(source), onload }));
  });
}

const { table, views } = JSON.parse(byId("data").textContent);
const text = (at) => table.texts[at];
table.rows = table.rows.map(([name, run, device, outcome, kind, status, marks, cells, command, id, facts, remarks, details]) => (
  {
    name, run: text(run), device: text(device), outcome: text(outcome), kind: text(kind), status: text(status),
    marks, cells, command: text(command[0]) ?? null, id, facts, remarks, details,
  }
));

function make(tag, content, className) {
  const element = document.createElement(tag);
  if (content !== undefined) element.textContent = content;
  if (className) element.className = className;
  if (tag === "button") element.type = "button";
  return element;
}

const columns = [
  { title: "Case", text: true, key: (row) => row.name },
  ...(table.severalRuns ? [{ title: "Run", text: true, wraps: true, key: (row) => row.run }] : []),
  ...(table.severalDevices ? [{ title: "Device", text: true, wraps: true, key: (row) => row.device }] : []),
  { title: "Status", text: true, key: (row) => row.outcome },
  ...table.columns.map((column, at) => ({
    ...column,
    key: (row) => row.cells[at]?.[0],
    show: (row) => row.cells[at]?.[1] ?? "-",
  })),
];
const state = { column: null, sign: 1, start: 0 };
const collator = new Intl.Collator(undefined, { numeric: true });

const MENUS = ["kind", "device", "status"];
const split = (words) => words.toLowerCase().split(/\s+/).filter(Boolean);

// For each key, the values that it has in this row.
function factsOf(row) {
  if (row.values) return row.values;
  row.values = new Map([
    ["device", [row.device.toLowerCase(), ...split(row.device)]],
    ...["kind", "status", "run", "id"].map((key) => [key, [row[key].toLowerCase()]]),
  ]);
  for (const fact of row.facts.map((at) => text(at).toLowerCase())) {
    const key = fact.slice(0, fact.indexOf("="));
    row.values.set(key, [...(row.values.get(key) ?? []), fact.slice(key.length + 1)]);
  }
  return row.values;
}

function wordsOf(row) {
  const run = table.severalRuns ? row.run : "";
  return (row.words ??= split([row.name, row.status, ...row.marks, run, row.device].join(" ")));
}

// The whole value must match. Only * is special, and 1e-4 is 0.0001.
function valueTest(wanted) {
  const parts = wanted.split("*");
  if (parts.length === 1) return (value) => value === wanted || (wanted && value && Number(value) === Number(wanted));
  return (value) => {
    let from = parts[0].length;
    for (const part of parts.slice(1, -1)) {
      from = value.indexOf(part, from);
      if (from < 0) return false;
      from += part.length;
    }
    return value.startsWith(parts[0]) && value.slice(from).endsWith(parts.at(-1));
  };
}

function termTest(term) {
  const at = term.indexOf("=");
  if (at > 0) {
    const [key, wanted] = [term.slice(0, at).replace(/^\+/, ""), term.slice(at + 1) || "*"];
    const tests = [wanted, ...wanted.split(",")].map(valueTest);
    return (row) => (factsOf(row).get(key) ?? []).some((value) => tests.some((test) => test(value)));
  }
  // A word that some case has means that word. Any other is taken for part of one.
  const whole = table.rows.some((row) => wordsOf(row).includes(term));
  const test = valueTest(whole || term.includes("*") ? term : `*${term}*`);
  return (row) => wordsOf(row).some(test);
}

function matching() {
  const terms = split(byId("filter").value).filter((term) => term !== "-");
  const tests = terms.map((term) => [termTest(term.replace(/^-/, "")), term[0] !== "-"]);
  const chosen = MENUS.map((key) => [key, byId(key).value]).filter(([, value]) => value);
  return table.rows.filter((row) => (
    chosen.every(([key, value]) => row[key] === value) && tests.every(([test, wanted]) => test(row) === wanted)
  ));
}

function sorted(rows) {
  const { column, sign } = state;
  if (!column) return rows;
  const compare = column.text ? collator.compare : (a, b) => a - b;
  const known = (row) => column.key(row) !== undefined;
  // A figure that was not measured comes last either way.
  return [
    ...rows.filter(known).sort((a, b) => sign * compare(column.key(a), column.key(b))),
    ...rows.filter((row) => !known(row)),
  ];
}

function detail(row, width) {
  const line = make("tr", undefined, "detail");
  const cell = line.appendChild(Object.assign(make("td"), { colSpan: width })).appendChild(make("div"));
  if (row.command === null) {
    cell.append(make("p", "Measured by orchestrator.bench in its caller's process, so it has no command."));
  } else {
    const [code, copy] = [make("code", row.command), make("button", "Copy")];
    copy.onclick = () => {
      getSelection().selectAllChildren(code);
      // The newer clipboard interface is missing on a page that is served without TLS.
      if (document.execCommand("copy")) copy.textContent = "Copied";
    };
    cell.append(code, copy);
  }
  cell.append(...row.remarks.map((at) => make("p", text(at))), ...row.details.map((at) => make("pre", text(at))));
  cell.append(make("p", `id ${row.id}`));
  return line;
}

function caseLine(row, shown) {
  const line = make("tr", undefined, "case");
  const [name, opener] = [make("td", undefined, "text name"), make("button", row.name)];
  name.append(opener, ...row.marks.flatMap((mark) => [" ", make("span", mark, "mark")]));
  name.title = row.command ?? "";
  line.append(name);
  for (const column of shown.slice(1)) {
    const cell = make("td", (column.show ?? column.key)(row), column.text ? "text" : "");
    if (column.wraps) cell.classList.add("wraps");
    if (column.title === "Status" && row.status !== "ok") {
      cell.classList.add(row.status === "skipped" ? "skipped" : "failed");
    }
    line.append(cell);
  }
  opener.ariaExpanded = "false";
  line.onclick = () => {
    const open = opener.ariaExpanded === "true";
    if (open) line.nextSibling.remove();
    else line.after(detail(row, shown.length));
    opener.ariaExpanded = String(!open);
  };
  return line;
}

function heading(column) {
  const cell = make("th", undefined, column.text ? "text" : "");
  cell.title = column.help ?? "";
  if (state.column === column) cell.ariaSort = state.sign > 0 ? "ascending" : "descending";
  cell.append(make("button", column.title));
  cell.onclick = () => {
    Object.assign(state, { column, sign: state.column === column ? -state.sign : 1, start: 0 });
    showTable();
    document.querySelector("#table th[aria-sort] button").focus();
  };
  return cell;
}

function showTable() {
  const rows = sorted(matching());
  const page = rows.slice(state.start, state.start + PAGE);
  const filled = (column) => page.some((row) => column.key(row) !== undefined);
  const shown = columns.filter((column) => column.text || column === state.column || filled(column));
  // The time must be in sight, also where the columns of text fill the window.
  const time = shown.findIndex((column) => !column.text);
  if (tight.matches && time > 0) shown.splice(1, 0, ...shown.splice(time, 1));
  const titles = make("tr");
  titles.append(...shown.map(heading));
  byId("table").tHead.replaceChildren(titles);
  byId("table").tBodies[0].replaceChildren(...page.map((row) => caseLine(row, shown)));
  const span = rows.length > PAGE ? `${state.start + 1} to ${state.start + page.length} of ` : "";
  byId("count").textContent = `${span}${rows.length.toLocaleString("en")} case${rows.length === 1 ? "" : "s"}`;
  byId("pages").hidden = rows.length <= PAGE;
  byId("previous").disabled = state.start === 0;
  byId("next").disabled = state.start + PAGE >= rows.length;
}

function setUpTable() {
  for (const key of MENUS) {
    const values = [...new Set(table.rows.map((row) => row[key]))];
    byId(key).append(...values.map((value) => Object.assign(make("option", value), { value })));
    byId(key).hidden = values.length < 2;
  }
  const from = (start) => {
    state.start = start;
    showTable();
  };
  for (const id of ["filter", ...MENUS]) byId(id).oninput = () => from(0);
  tight.addEventListener("change", showTable);
  byId("previous").onclick = () => from(state.start - PAGE);
  byId("next").onclick = () => from(state.start + PAGE);
  showTable();
}

// Plotly's own ticks on a logarithmic axis are bare digits, or overlap.
function logTicks(traces, name) {
  const [letter, own] = [name[0], name.replace("axis", "")];
  const values = traces.filter((trace) => (trace[`${letter}axis`] ?? letter) === own).flatMap((trace) => trace[letter]);
  const logs = values.filter((value) => value > 0).map(Math.log10);
  const low = logs.reduce((a, b) => Math.min(a, b), Infinity);
  const high = logs.reduce((a, b) => Math.max(a, b), -Infinity);
  if (!(high - low > 0.7)) return { minorloglabels: "complete", nticks: 6 };
  const steps = high - low < 2.5 ? [1, 2, 5] : [1];
  const tickvals = [];
  for (let power = Math.floor(low) - 1; power <= high + 1; power += Math.ceil((high - low) / 8)) {
    tickvals.push(...steps.map((step) => step * 10 ** power));
  }
  const format = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 2 });
  return { tickvals, ticktext: tickvals.map(format.format) };
}

const dark = matchMedia("(prefers-color-scheme: dark)");
const themed = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
const LINE = 15;
const linesOf = (names) => Math.max(...names.map((name) => name.split("<br>").length));

// Each row gets the room that its name needs. On a narrow page the name stands above its bars.
function placeRows(layout) {
  const { ticktext, tickvals } = layout.yaxis;
  const [count, lines] = [Math.max(2, ticktext.length), linesOf(ticktext)];
  const given = (layout.height - 130) / count;
  if (!narrow.matches) {
    layout.height += count * Math.max(0, (lines + 0.6) * (LINE + 2) - given);
    return;
  }
  const [bar, each] = [0.7 * given, 0.7 * given + lines * LINE + 10];
  Object.assign(layout, { height: 100 + ticktext.length * each, bargap: 1 - bar / each, annotations: [] });
  layout.margin = { ...layout.margin, l: 8, t: 10 };
  layout.thinned = bar / each / 0.8;
  for (const name of ["yaxis", "yaxis2"].filter((key) => layout[key])) {
    const edge = bar / each / 2 + 0.04;
    Object.assign(layout[name], { showticklabels: false, range: [ticktext.length - 1 + edge, edge - 1] });
    layout.annotations.push(...tickvals.map((y) => ({
      text: ticktext[y], font: { size: 12 }, align: "left", showarrow: false, borderpad: 0,
      xref: "paper", x: 0, xanchor: "left", yref: name.replace("axis", ""), y, yanchor: "bottom", yshift: bar / 2 + 1,
    })));
  }
}

// Panels that stood side by side go one below the other.
function stackPanels(layout) {
  const [each, gap] = [layout.yaxis.rows ? layout.height - 100 : 230, 80];
  const share = each / (2 * each + gap);
  layout.height = 2 * each + gap + 100;
  layout.xaxis.domain = layout.xaxis2.domain = [0, 1];
  layout.yaxis.domain = [1 - share, 1];
  layout.yaxis2.domain = [0, share];
}

function fitsIn(menu, words) {
  const pen = Object.assign(make("canvas").getContext("2d"), { font: getComputedStyle(menu).font });
  // The menu's padding and arrow take the rest.
  return pen.measureText(words).width <= menu.clientWidth - 32;
}

async function draw(section) {
  // The palette's first blue is too dim on a dark page.
  const colours = { ink: themed("ink"), paper: themed("paper"), ...(dark.matches && { "#0072b2": "#2b8fd6" }) };
  const chosen = views[section.id][section.querySelector("select")?.selectedIndex ?? 0];
  const view = JSON.parse(JSON.stringify(chosen), (key, value) => (
    key.endsWith("color") && typeof value === "string" ? (colours[value] ?? value) : value
  ));
  const plot = section.querySelector(".plot");
  const layout = {
    height: 420,
    font: { family: "system-ui, sans-serif", size: narrow.matches ? 12 : 13, color: colours.ink },
    paper_bgcolor: colours.paper,
    plot_bgcolor: colours.paper,
    showlegend: view.data.some((trace) => trace.name && trace.showlegend !== false),
    legend: { orientation: "h", xref: "container", x: 0, yref: "container", y: 1, yanchor: "top", traceorder: "normal", maxheight: 2000 },
    hoverlabel: { bgcolor: colours.paper, font: { color: colours.ink } },
    modebar: { bgcolor: colours.paper, color: themed("edge"), activecolor: colours.ink },
    hovermode: "closest",
    // On a phone, a swipe must scroll the page.
    dragmode: narrow.matches ? false : "zoom",
    ...view.layout,
    margin: { t: 24, r: 16, b: 48, l: narrow.matches ? 40 : 60, ...view.layout.margin },
  };
  for (const key of Object.keys(layout).filter((name) => /^[xy]axis/.test(name))) {
    const log = layout[key].type === "log" && !layout[key].tickvals ? logTicks(view.data, key) : {};
    layout[key] = { automargin: true, ticklabelstandoff: 4, gridcolor: themed("grid"), zerolinecolor: themed("edge"), ...log, ...layout[key] };
  }
  if (layout.yaxis.rows) placeRows(layout);
  if (narrow.matches && layout.xaxis2) stackPanels(layout);
  for (const trace of view.data.filter((own) => own.width && layout.thinned)) {
    Object.assign(trace, { width: trace.width * layout.thinned, offset: trace.offset * layout.thinned });
  }
  section.querySelector(".own").textContent = view.caption;
  for (const name of section.querySelectorAll(".chosen")) {
    Object.assign(name, { textContent: view.name, hidden: fitsIn(section.querySelector("select"), view.name) });
  }
  plot.style.maxWidth = layout.widest ? `${layout.widest}px` : "";
  plot.style.minHeight = plot.style.height = `${layout.height}px`;
  const buttons = [["zoom2d", "pan2d", "resetScale2d", "toImage"]];
  const config = { responsive: true, displaylogo: false, modeBarButtons: buttons, ...(narrow.matches && { displayModeBar: false }) };
  await Plotly.newPlot(plot, view.data, layout, config);
  // A legend of several lines must not take its room from the plot.
  const more = (plot.querySelector(".legend .bg")?.getBBox().height ?? 0) - 30;
  if (more > 10) {
    plot.style.minHeight = plot.style.height = `${layout.height + more}px`;
    await Plotly.relayout(plot, { height: layout.height + more });
  }
}

async function drawAll() {
  delete document.body.dataset.ready;
  for (const section of document.querySelectorAll("section.chart")) {
    // The findings and the table are usable while the charts come in.
    await new Promise((resume) => setTimeout(resume));
    await draw(section);
  }
  document.body.dataset.ready = "true";
  console.info(`Drawn after ${Math.round(performance.now())} ms`);
}

async function setUpCharts() {
  await loadPlotly();
  for (const section of document.querySelectorAll("section.chart")) {
    section.querySelector("select")?.addEventListener("change", () => draw(section));
  }
  let drawing = drawAll();
  for (const query of [narrow, dark]) query.onchange = () => (drawing = drawing.then(drawAll));
}

setUpTable();
setUpCharts();
