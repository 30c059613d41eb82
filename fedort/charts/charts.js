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

// Adds a card to `parent`, and returns a function that draws it again.
// `configure()` gives Chart.js's `data` and `options`, the chart's `height`, and any `remark` for its caption.
function chartCard(parent, type, title, configure) {
  const canvas = html("canvas", { role: "img", "aria-label": title });
  const [note, frame] = [html("small"), html("div", {}, canvas)];
  const button = html("button", { "aria-label": `Save ${title} as PNG` }, "PNG");
  parent.append(html("figure", {}, html("figcaption", {}, title, note), button, frame));
  const chart = new Chart(canvas, { type });

  function draw() {
    const { data, options, height, remark = "" } = configure();
    note.textContent = remark;
    frame.style.height = `${height}px`;
    for (const scale of Object.values(options.scales)) {
      scale.grid = { color: colour("rule"), ...scale.grid };
      for (const part of ["ticks", "title"]) scale[part] = { color: colour("faint"), ...scale[part] };
    }
    Object.assign(chart, { data, options: { color: colour("ink"), ...options } }).update();
  }

  // The picture has its own title and legend, and the same width on every screen.
  button.onclick = () => {
    const { plugins } = chart.options;
    Object.assign(plugins.title, { display: true, text: [title, note.textContent].filter(Boolean), color: colour("ink") });
    const entries = plugins.legend ? chart.legend.legendItems.length : 0;
    if (entries) plugins.legend.display = true;
    chart.resize(900, Math.max(450, chart.height) + 8 * entries);
    chart.update();
    html("a", { href: chart.toBase64Image(), download: `${title}.png` }).click();
    chart.resize();
    draw();
  };
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
  return draw;
}
