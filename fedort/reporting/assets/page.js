// The report's controls, and the view of the data that they change.

const byId = id => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const COLOURS = 7; // charts.css has this many; dashes tell their repeats apart
const DASHES = [[], [7, 3], [2, 3], [9, 3, 2, 3], [14, 4]];
data.groups.forEach((group, at) => {
  group.colour = `series-${at % COLOURS}`;
  group.dash = DASHES[Math.floor(at / COLOURS) % DASHES.length];
});

const view = {
  axis: data.axes[0],
  zoom: null,
  log: false,
  bands: data.groups.length <= COLOURS, // more would hide each other; pointing at a series shows its own
  hidden: new Set(),
  highlighted: null,
  shown: () => data.groups.filter(group => !view.hidden.has(group)),
  colourOf(group, opacity = 1) {
    const dimmed = view.highlighted && view.highlighted !== group && !view.hidden.has(view.highlighted);
    return colour(group.colour, dimmed ? 0.12 * opacity : opacity);
  },
  toggle(group) {
    if (!view.hidden.delete(group)) view.hidden.add(group);
    view.change();
  },
  change(changes = {}) {
    Object.assign(view, changes);
    byId("reset").hidden = !view.zoom && !view.hidden.size;
    keys.forEach((key, at) => key.setAttribute("aria-pressed", !view.hidden.has(data.groups[at])));
    rows.forEach(row => row.classList.toggle("off", view.hidden.has(data.groups[row.dataset.group])));
    charts.forEach(draw => draw());
  },
};

const charts = [
  ...(data.groups.some(group => group.spread) ? [spreadCard(view)] : []),
  ...data.charts.map((chart, metric) => curveCard(chart, metric, view)),
];
const labelCharts = data.labels.map(labelCard);
const drawAll = () => [view.change, ...labelCharts].forEach(draw => draw());

function swatch(group) {
  const sample = byId("swatch").content.firstChild.cloneNode(true);
  Object.assign(sample.style, { stroke: `var(--${group.colour})`, strokeDasharray: group.dash.join(" ") });
  return sample;
}

function highlighting(node, group) {
  node.onpointerenter = () => view.change({ highlighted: group });
  node.onpointerleave = () => view.change({ highlighted: null });
}

const keys = data.groups.map(group => {
  const key = html("button", {}, swatch(group), group.name);
  key.onclick = () => view.toggle(group);
  key.ondblclick = () => view.change({ hidden: new Set(data.groups.filter(other => other !== group)) });
  highlighting(key, group);
  return key;
});
byId("legend").append(...keys);
byId("content").ondblclick = event => event.target.matches("canvas") && view.change({ zoom: null });
byId("reset").onclick = () => view.change({ zoom: null, hidden: new Set() });

// Without autocomplete, Back would restore the controls, and the charts would start afresh.
for (const axis of data.axes) {
  const radio = html("input", { type: "radio", name: "axis", value: axis.key, autocomplete: "off" });
  radio.checked = axis === view.axis;
  radio.onchange = () => view.change({ axis, zoom: null });
  byId("axes").append(html("label", {}, radio, ` ${axis.title}`));
}
for (const option of ["bands", "log"]) {
  byId(option).checked = view[option];
  byId(option).onchange = event => view.change({ [option]: event.target.checked });
}
byId("dark").checked = matchMedia("(prefers-color-scheme: dark)").matches;
byId("dark").onchange = event => {
  document.documentElement.style.colorScheme = event.target.checked ? "dark" : "light";
  drawAll();
};

const rows = [...document.querySelectorAll("tr[data-group]")];
for (const row of rows) {
  const group = data.groups[row.dataset.group];
  row.cells[0].append(html("div", {}, swatch(group), ...row.cells[0].childNodes));
  highlighting(row, group);
}

// The summary sorts by any column, with missing figures last.
const heads = [...byId("figures").tHead.rows[0].cells];
heads.forEach((head, column) => {
  head.append(html("button", {}, ...head.childNodes));
  head.onclick = () => {
    const sign = (head.ariaSort ?? (column ? "ascending" : "descending")) === "descending" ? 1 : -1;
    heads.forEach(other => other.removeAttribute("aria-sort"));
    head.ariaSort = sign > 0 ? "ascending" : "descending";
    const rank = row => sign * (row.cells[column].dataset.value ?? sign * Infinity);
    const byName = (a, b) => sign * a.cells[0].textContent.localeCompare(b.cells[0].textContent, "en", { numeric: true });
    const body = byId("figures").tBodies[0];
    body.append(...[...body.rows].sort(column ? (a, b) => rank(a) - rank(b) : byName));
  };
});

// What is folded away would be missing from paper.
addEventListener("beforeprint", () => {
  const folded = [...document.querySelectorAll("details:not([open])")];
  folded.forEach(part => (part.open = true));
  addEventListener("afterprint", () => folded.forEach(part => (part.open = false)), { once: true });
});

drawAll();
