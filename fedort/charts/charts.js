// A Chart.js chart in a card, for the report and the status page.
// Users' names reach a page only as text nodes, or as text drawn on a canvas.

function html(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

// A colour of charts.css in the current theme. A canvas cannot read CSS variables itself.
const probe = document.body.appendChild(html("span", { hidden: "" }));
function colour(name, opacity = 1) {
  probe.style.color = `var(--${name})`;
  return Chart.helpers.color(getComputedStyle(probe).color).alpha(opacity).rgbString();
}

Object.assign(Chart.defaults, { animation: false, maintainAspectRatio: false, devicePixelRatio: Math.max(2, devicePixelRatio) });
Object.assign(Chart.defaults.plugins.legend.labels, { boxWidth: 22, boxHeight: 2 });
Chart.defaults.plugins.legend.position = "bottom";
Chart.defaults.plugins.tooltip.boxPadding = 4;
Chart.defaults.font.family = "system-ui, sans-serif";
Chart.defaults.elements.line.borderWidth = 2;
Chart.register({
  id: "background", // a saved picture would otherwise be transparent
  beforeDraw({ ctx, width, height }) {
    ctx.fillStyle = colour("card");
    ctx.fillRect(0, 0, width, height);
  },
});

function configured(configure) {
  const chart = configure();
  for (const scale of Object.values(chart.options.scales)) {
    scale.grid = { color: colour("rule"), ...scale.grid };
    for (const part of ["ticks", "title"]) scale[part] = { color: colour("faint"), ...scale[part] };
  }
  return { ...chart, options: { color: colour("ink"), ...chart.options } };
}

// Tab shows a chart's last values, and the arrow keys, Home and End move along it.
function readByKeyboard(chart, spoken) {
  let at = Infinity;
  function show() {
    const across = chart.options.indexAxis === "y" ? "y" : "x";
    const area = chart.chartArea;
    const lines = chart.getSortedVisibleDatasetMetas();
    const inside = ({ x }) => x >= area.left - 1 && x <= area.right + 1;
    const places = [...new Set(lines.flatMap(meta => meta.data.filter(inside).map(mark => Math.round(mark[across]))))].sort((a, b) => a - b);
    at = Math.max(0, Math.min(at, places.length - 1));
    const point = { x: (area.left + area.right) / 2, y: (area.top + area.bottom) / 2, [across]: places[at], native: {} };
    const { mode } = chart.options.interaction;
    const active = chart.getElementsAtEventForMode(point, mode === "curves" ? mode : "index", { axis: across, intersect: false }, false);
    chart.tooltip.setActiveElements(active, point);
    chart.render();
    spoken.textContent = [...(chart.tooltip.title ?? []), ...(chart.tooltip.body ?? []).flatMap(part => part.lines)].join("; ");
  }
  chart.canvas.onfocus = () => chart.canvas.matches(":focus-visible") && show();
  chart.canvas.onblur = () => {
    chart.tooltip.setActiveElements([], {});
    chart.render();
  };
  chart.canvas.onkeydown = event => {
    const to = { ArrowLeft: at - 1, ArrowUp: at - 1, ArrowRight: at + 1, ArrowDown: at + 1, Home: 0, End: Infinity }[event.key];
    if (to === undefined) return;
    event.preventDefault();
    at = to;
    show();
  };
}

// Adds a card to `parent`, and returns a function that draws it again.
// `configure()` gives Chart.js's `data` and `options`, and the chart's `height`. It may add a `remark` for the
// caption, a function that gives the data's `rows`, and one that will `reset` a zoom.
function chartCard(parent, type, title, configure) {
  const canvas = html("canvas", { role: "img", "aria-label": title, tabindex: 0 });
  const [note, frame, spoken] = [html("small"), html("div", {}, canvas), html("output", { "aria-live": "polite" })];
  const unzoom = html("button", { class: "unzoom" }, "Reset zoom");
  const saving = savingButtons(type, title, () => configured(configure));
  const card = html("figure", {}, html("figcaption", {}, title, note), html("menu", {}, unzoom, ...saving), frame, spoken);
  parent.append(card);
  const chart = new Chart(canvas, { type });
  readByKeyboard(chart, spoken);

  function draw() {
    const { data, options, height, remark = "", reset } = configured(configure);
    note.textContent = remark;
    frame.style.height = `${height}px`;
    Object.assign(unzoom, { hidden: !reset, onclick: reset });
    Object.assign(chart, { data, options }).update();
  }

  // A canvas keeps the screen's width on paper, where a drawing scales.
  addEventListener("beforeprint", () => {
    const { svg } = picture(type, () => configured(configure), 480);
    frame.after(svg);
    addEventListener("afterprint", () => svg.remove(), { once: true });
  });
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
  return draw;
}
