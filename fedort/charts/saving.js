// A chart as a file for a paper: SVG or PNG with its own title and legend, and its data as CSV.

function savingButtons(type, title, configure) {
  const blob = (type, ...parts) => URL.createObjectURL(new Blob(parts, { type }));
  const formats = {
    SVG: () => blob("image/svg+xml", new XMLSerializer().serializeToString(picture(type, configure, 900, title).svg)),
    PNG: () => picture(type, configure, 900, title).png,
    CSV: () => blob("text/csv", csv(rowsOf(configure()))),
  };
  return Object.entries(formats).map(([format, address]) => {
    const button = html("button", { "aria-label": `Save ${title} as ${format}` }, format);
    button.onclick = () => html("a", { href: address(), download: `${title}.${format.toLowerCase()}` }).click();
    return button;
  });
}

const rowsOf = ({ rows, data }) => rows?.() ?? [["series", "x", "y"], ...data.datasets.flatMap(line => line.data.map(({ x, y }) => [line.label, x, y]))];

// An apostrophe keeps a spreadsheet from running a name as a formula. Excel knows UTF-8 only by its mark.
function csv(rows) {
  const cell = value => (typeof value === "string" ? `"${value.replace(/^\s*[-=+@]/, "'$&").replaceAll('"', '""')}"` : value ?? "");
  const text = rows.map(row => `${row.map(cell).join()}\r\n`).join("");
  return /[^\0-\x7f]/.test(text) ? `\ufeff${text}` : text;
}

// Draws the chart afresh, in the light theme and at one width on every screen.
function picture(type, configure, width, title) {
  probe.style.colorScheme = "light";
  const { data, options, height, remark } = configure();
  const entries = options.plugins.legend ? data.datasets.filter(dataset => dataset.label !== undefined).length : 0;
  const canvas = html("canvas", { width, height: Math.max(height, width / 2) + 8 * entries });
  const svg = recordAsSvg(canvas, 2);
  const plugins = {
    ...options.plugins, tooltip: false, zoom: false,
    legend: entries > 0 && { ...options.plugins.legend, display: true },
    title: { display: Boolean(title), text: [title, remark].filter(Boolean), color: colour("ink") },
  };
  // With `segment`, lines are drawn on the context, where they can be recorded, and not as Path2D.
  const chart = new Chart(canvas, { type, data, options: { ...options, plugins, responsive: false, devicePixelRatio: 2, events: [], segment: {} } });
  const png = chart.toBase64Image();
  const drawing = svg.cloneNode(true);
  chart.destroy();
  probe.style.colorScheme = "";
  return { png, svg: drawing };
}

// An SVG element that gains a shape for whatever is drawn on the canvas. It covers the calls that Chart.js makes.
function recordAsSvg(canvas, ratio) {
  function shape(tag, attributes, ...children) {
    const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
    node.append(...children);
    return node;
  }
  const { width, height } = canvas;
  const svg = shape("svg", { width, height, viewBox: `0 0 ${width} ${height}` });
  const ctx = canvas.getContext("2d");
  let [path, group] = ["", svg];
  const saved = [];

  const matrix = () => new DOMMatrix().scale(1 / ratio).multiply(ctx.getTransform());
  // Viewers lose their precision on a point that lies far outside.
  const brief = value => Number(Math.max(-1e6, Math.min(value, 1e6)).toFixed(2));
  const point = (x, y) => (({ x, y }) => `${brief(x)} ${brief(y)}`)(matrix().transformPoint({ x, y }));
  const box = (x, y, w, h) => `M${point(x, y)}L${point(x + w, y)}L${point(x + w, y + h)}L${point(x, y + h)}Z`;
  function paint(kind, style) {
    const ink = Chart.helpers.color(style);
    return { [`${kind}-opacity`]: brief(ink.rgb.a * ctx.globalAlpha), [kind]: ink.alpha(1).hexString() };
  }
  const fill = d => group.append(shape("path", { d, ...paint("fill", ctx.fillStyle) }));
  const stroke = d => group.append(shape("path", {
    d, fill: "none", ...paint("stroke", ctx.strokeStyle), "stroke-width": ctx.lineWidth, "stroke-linejoin": "round",
    "stroke-dasharray": ctx.getLineDash().join(" ") || "none",
  }));
  const lineTo = (x, y) => (path += (path ? "L" : "M") + point(x, y));

  const calls = {
    save: () => saved.push(group),
    restore: () => (group = saved.pop() ?? svg),
    clearRect: () => svg.replaceChildren(),
    beginPath: () => (path = ""),
    closePath: () => (path += path && "Z"),
    moveTo: (x, y) => (path += `M${point(x, y)}`),
    lineTo,
    rect: (...sides) => (path += box(...sides)),
    arc(x, y, radius, from, to) {
      for (let step = 0; step <= 16; step++) {
        const angle = from + ((to - from) * step) / 16;
        lineTo(x + radius * Math.cos(angle), y + radius * Math.sin(angle));
      }
    },
    fill: () => fill(path),
    stroke: () => stroke(path),
    fillRect: (...sides) => fill(box(...sides)),
    strokeRect: (...sides) => stroke(box(...sides)),
    clip() {
      const id = `clip-${(recordAsSvg.clips = (recordAsSvg.clips ?? 0) + 1)}`;
      group.append(shape("clipPath", { id }, shape("path", { d: path })));
      group = group.appendChild(shape("g", { "clip-path": `url(#${id})` }));
    },
    fillText(text, x, y) {
      const { a, b, c, d, e, f } = matrix().translate(x, y - (ctx.measureText(text).alphabeticBaseline ?? 0));
      group.append(shape("text", {
        transform: `matrix(${[a, b, c, d, e, f].map(brief)})`, ...paint("fill", ctx.fillStyle),
        "font-family": "sans-serif", "font-size": /[\d.]+(?=px)/.exec(ctx.font)[0], "font-weight": /bold/.test(ctx.font) ? "bold" : "normal",
        "text-anchor": { center: "middle", right: "end" }[ctx.textAlign] ?? "start",
      }, `${text}`.toWellFormed().replace(/[\0-\x1f\ufffe\uffff]/g, " "))); // which XML cannot hold
    },
  };
  for (const [name, record] of Object.entries(calls)) {
    const draw = ctx[name].bind(ctx);
    ctx[name] = (...given) => {
      record(...given);
      draw(...given);
    };
  }
  return svg;
}
