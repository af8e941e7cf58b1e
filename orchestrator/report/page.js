"use strict";
// Every text from the results reaches the page through textContent, and never as markup.

const PAGE = 50;
const byId = (id) => document.getElementById(id);

// As a script with an address, the library is parsed on another thread.
async function loadPlotly() {
  const text = atob(byId("plotly").textContent);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  const source = await new Response(stream, { headers: { "Content-Type": "text/javascript;charset=utf-8" } }).blob();
  await new Promise((onload) => {
    document.head.append(Object.assign(document.createElement("script"), { src: URL.createObjectURL(source), onload }));
  });
}

const { table, views } = JSON.parse(byId("data").textContent);
table.rows = table.rows.map(([name, run, kind, status, marks, cells, command, id, ...remarks]) => (
  { name, run, kind, status, marks, cells, command, id, remarks }
));

function make(tag, text, className) {
  const element = document.createElement(tag);
  if (text !== undefined) element.textContent = text;
  if (className) element.className = className;
  if (tag === "button") element.type = "button";
  return element;
}

const columns = [
  { title: "Case", text: true, key: (row) => row.name },
  ...(table.several ? [{ title: "Run", text: true, key: (row) => row.run }] : []),
  { title: "Status", text: true, key: (row) => row.status },
  ...table.columns.map((column, at) => ({
    ...column,
    key: (row) => row.cells[at]?.[0],
    show: (row) => row.cells[at]?.[1] ?? "-",
  })),
];
const state = { column: null, sign: 1, start: 0 };
const collator = new Intl.Collator(undefined, { numeric: true });

function matching() {
  const words = byId("filter").value.toLowerCase().split(/\s+/).filter((word) => word && word !== "-");
  const [kind, status] = [byId("kind").value, byId("status").value];
  return table.rows.filter((row) => {
    if ((kind && row.kind !== kind) || (status && row.status !== status)) return false;
    row.words ??= [row.name, row.status, ...row.marks, table.several ? row.run : ""].join(" ").toLowerCase();
    return words.every((word) => (word[0] === "-" ? !row.words.includes(word.slice(1)) : row.words.includes(word)));
  });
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
  const cell = line.appendChild(make("td"));
  cell.colSpan = width;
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
  cell.append(...row.remarks.map((at) => make("p", table.remarks[at])), make("p", `id ${row.id}`));
  return line;
}

function caseLine(row, shown) {
  const line = make("tr", undefined, "case");
  const [name, opener] = [make("td", undefined, "text name"), make("button", row.name)];
  // The last remark only says where it ran.
  const warned = row.status === "ok" && row.remarks.length > 1 ? ["warning"] : [];
  name.append(opener, ...[...row.marks, ...warned].map((mark) => make("span", mark, "mark")));
  name.title = row.command ?? "";
  line.append(name);
  for (const column of shown.slice(1)) {
    const cell = make("td", (column.show ?? column.key)(row), column.text ? "text" : "");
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
  for (const key of ["kind", "status"]) {
    const values = [...new Set(table.rows.map((row) => row[key]))];
    byId(key).append(...values.map((value) => make("option", value)));
    byId(key).hidden = values.length < 2;
  }
  const from = (start) => {
    state.start = start;
    showTable();
  };
  for (const id of ["filter", "kind", "status"]) byId(id).oninput = () => from(0);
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
  if (!(high - low > 0.7)) return { minorloglabels: "complete" };
  const steps = high - low < 2.5 ? [1, 2, 5] : [1];
  const tickvals = [];
  for (let power = Math.floor(low) - 1; power <= high + 1; power += Math.ceil((high - low) / 8)) {
    tickvals.push(...steps.map((step) => step * 10 ** power));
  }
  const format = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 2 });
  return { tickvals, ticktext: tickvals.map(format.format) };
}

function draw(section) {
  const view = structuredClone(views[section.id][section.querySelector("select")?.selectedIndex ?? 0]);
  const plot = section.querySelector(".plot");
  const layout = {
    height: 420,
    font: { family: "system-ui, sans-serif", size: 13, color: "#1c2430" },
    showlegend: view.data.some((trace) => trace.name),
    legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom", traceorder: "normal" },
    hoverlabel: { bgcolor: "#fff", font: { color: "#1c2430" } },
    hovermode: "closest",
    ...view.layout,
    margin: { t: 34, r: 16, b: 48, l: 60, ...view.layout.margin },
  };
  for (const key of Object.keys(layout).filter((name) => /^[xy]axis/.test(name))) {
    const log = layout[key].type === "log" && !layout[key].tickvals ? logTicks(view.data, key) : {};
    layout[key] = { automargin: true, gridcolor: "#e8ecf0", zerolinecolor: "#b9c2cd", ...log, ...layout[key] };
  }
  section.querySelector(".own").textContent = view.caption;
  plot.style.minHeight = plot.style.height = `${layout.height}px`;
  const buttons = [["zoom2d", "pan2d", "resetScale2d", "toImage"]];
  return Plotly.newPlot(plot, view.data, layout, { responsive: true, displaylogo: false, modeBarButtons: buttons });
}

async function drawAll() {
  await loadPlotly();
  for (const section of document.querySelectorAll("section.chart")) {
    section.querySelector("select")?.addEventListener("change", () => draw(section));
    // The findings and the table are usable while the charts come in.
    await new Promise((resume) => setTimeout(resume));
    await draw(section);
  }
  document.body.dataset.ready = "true";
  console.info(`Drawn after ${Math.round(performance.now())} ms`);
}

setUpTable();
drawAll();
