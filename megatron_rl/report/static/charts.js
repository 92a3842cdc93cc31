// Line charts, drawn at their size on the screen so that labels stay legible.
// A point is [step, seconds, mean], and if it merges several steps also [lowest, highest].

const COLOURS = 8;
const DASHES = ["none", "7 3", "2 3", "9 3 2 3"];
const TIME_UNITS = [[3600, "h"], [60, "min"], [1, "s"]];

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return fill(node, children);
}

// Beyond blue and orange, runs differ in their dashes too, for readers to whom the colours look alike.
function pen(run, node) {
  const dashes = DASHES[(Math.floor(run.index / 2) + Math.floor(run.index / COLOURS)) % DASHES.length];
  return styled(node, { color: `var(--colour-${run.index % COLOURS})`, "--dashes": dashes });
}

const swatch = (run) =>
  pen(run, shape("svg", { class: "swatch", "aria-hidden": true }, shape("path", { class: "line", d: "M0 5H20" })));

function roundTicks(low, high, count, smallest = 0) {
  const rough = Math.max((high - low) / count, smallest);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
  const first = Math.floor(low / gap + 1e-9);
  return Array.from({ length: Math.ceil(high / gap - 1e-9) - first + 1 }, (_, i) => (first + i) * gap);
}

function extent(values) {
  return values.reduce(([low, high], value) => [Math.min(low, value), Math.max(high, value)], [Infinity, -Infinity]);
}

// { ticks, place }, where place gives 0 at the bottom and 1 at the top.
function verticalScale(values, { log, zero }) {
  if (log && values.some((value) => value > 0)) {
    const [low, high] = extent(values.filter((value) => value > 0).map(Math.log10));
    const powers = roundTicks(low, Math.max(high, low + 0.01), 4, 1);
    const place = (value) => Math.max(0, (Math.log10(Math.max(value, 0)) - powers[0]) / (powers.at(-1) - powers[0]));
    return { ticks: powers.map((power) => 10 ** power), place };
  }
  let [low, high] = extent(zero || !values.length ? [0, ...values] : values);
  if (high - low <= 1e-5 * Math.abs(high)) [low, high] = high ? extent([0, low, 1.1 * high]) : [0, 1];
  const ticks = roundTicks(low, high, 5);
  return { ticks, place: (value) => (value - ticks[0]) / (ticks.at(-1) - ticks[0]) };
}

// Each point's [low, high]: the interval that the run recorded beside the metric, or the range of merged steps.
function bandOf(run, key) {
  const { points } = run.curves.get(key);
  const [low, high] = ["_low", "_high"].map((ending) => run.curves.get(key + ending)?.points);
  const hasInterval = low?.length === points.length && high?.length === points.length;
  return points.map((p, i) => (hasInterval ? [low[i][2], high[i][2]] : [p[3] ?? p[2], p[4] ?? p[2]]));
}

function plot(lines, spec, axis, width, height) {
  const values = lines.flatMap((line) => [...line.points.map((point) => point[2]), ...line.band.flat()]);
  const { ticks, place } = verticalScale(values, spec);
  const labels = ticks.map((tick) => (spec.share ? `${figure(100 * tick, 6)}%` : figure(tick, 6)));
  const left = 10 + 7 * Math.max(4, ...labels.map((label) => label.length));
  const [right, top, bottom] = [width - 16, 10, height - 22];
  const x = (point) => left + ((right - left) * (point[axis.index] - axis.low)) / (axis.high - axis.low);
  const y = (value) => bottom - (bottom - top) * place(value);
  const [size, unit] = axis.index ? TIME_UNITS.find(([size]) => axis.high > 2 * size || size === 1) : [1, ""];
  const marks = roundTicks(axis.low / size, axis.high / size, Math.max(3, (right - left) / 70), axis.index ? 0 : 1);
  const grid = [
    ticks.map((tick, i) => [
      shape("path", { class: "grid", d: `M${left} ${y(tick)}H${right}` }),
      shape("text", { x: left - 8, y: y(tick) + 4, "text-anchor": "end" }, labels[i]),
    ]),
    marks.filter((mark) => mark * size >= axis.low && mark * size <= axis.high).map((mark) => {
      const where = { x: x([mark, mark * size]), y: height - 4, "text-anchor": "middle" };
      return shape("text", where, `${figure(mark, 7)} ${unit}`);
    }),
  ];
  const drawn = lines.map(({ run, points, band, broken }) => {
    const along = (height) => points.map((point, i) => `${x(point).toFixed(1)} ${y(height(point, i)).toFixed(1)}`);
    const outline = [...along((_, i) => band[i][0]), ...along((_, i) => band[i][1]).reverse()];
    const line = points.length > 60 ? "line dense" : "line";
    return pen(run, shape("g", {},
      points.length && shape("path", { class: "band", d: `M${outline.join("L")}Z` }),
      points.length && shape("path", { class: line, d: `M${along((point) => point[2]).join("L")}` }),
      points.length <= 16 && points.map((point) => shape("circle", { cx: x(point), cy: y(point[2]), r: 2.5 })),
      broken && shape("path", { class: "broken", d: `M${x(broken)} ${top}V${bottom}` })));
  });
  return { x, y, parts: [grid, drawn], rule: (point) => `M${x(point)} ${top}V${bottom}` };
}

// spec: { title, key, about, share, log, zero, ifZero, ifAbsent }. axis: { index in a point, low, high }.
function chart(spec, runs, axis) {
  const measured = runs.filter((run) => run.curves.has(spec.key));
  const lines = measured
    .map((run) => ({ run, ...run.curves.get(spec.key), band: bandOf(run, spec.key) }))
    .filter((line) => !spec.ifZero || line.broken || line.band.flat().some(Boolean));
  const caption = el("figcaption", el("h3", spec.title), el("p.quiet", spec.about));
  if (!lines.length) {
    const reason = measured.length ? spec.ifZero : (spec.ifAbsent ?? "Not recorded.");
    return el("figure.card.empty", caption, el("p.quiet", withCode(runs.length ? reason : "No run is chosen.")));
  }
  const svg = shape("svg", { class: "plot", tabindex: 0, role: "img", "aria-label": plain(`Chart of ${spec.key}`) });
  const readout = el(RUNS.length > 1 ? "ul.readout.several" : "ul.readout");
  const format = spec.share ? percent : figure;
  const stops = [...new Map(lines.flatMap((line) => line.points.map((p) => [p[axis.index], p]))).values()];
  stops.sort((a, b) => a[axis.index] - b[axis.index]);
  const cursor = shape("g", {});
  let view, stop;

  const nearest = (points, to) =>
    points.reduce((a, b) => (Math.abs(view.x(b) - to) < Math.abs(view.x(a) - to) ? b : a));

  // With no stop, each run's last point.
  function read(at) {
    stop = at;
    fill(cursor, at && shape("path", { class: "rule", d: view.rule(at) }));
    fill(readout, runs.map((run) => {
      const line = lines.find((each) => each.run === run);
      const name = RUNS.length > 1 && [swatch(run), el("bdi", run.name)];
      const broken = line?.broken && el("span.bad", `not finite at step ${whole(line.broken[0])}`);
      const lack = measured.includes(run) ? "0 or not measured" : "not recorded";
      if (!line?.points.length) return el("li", name, broken || el("span.quiet", lack));
      const point = at ? nearest(line.points, view.x(at)) : line.points.at(-1);
      const [low, high] = line.band[line.points.indexOf(point)];
      const steps = `${point.length > 3 ? "near" : "step"} ${whole(point[0])}`;
      if (at) cursor.append(pen(run, shape("circle", { cx: view.x(point), cy: view.y(point[2]), r: 4.5 })));
      const range = !name && run.curves.has(`${spec.key}_low`) ? `${format(low)} to ${format(high)}, ` : "";
      return el("li", name, el("b", format(point[2])), el("span.quiet", range + steps), broken);
    }));
  }

  svg.draw = () => {
    view = plot(lines, spec, axis, svg.clientWidth, svg.clientHeight);
    fill(svg, view.parts, cursor);
    read(stop);
  };
  svg.onpointermove = svg.onpointerdown = (event) =>
    stops.length && read(nearest(stops, event.clientX - svg.getBoundingClientRect().left));
  svg.onpointerleave = svg.onblur = () => read(undefined);
  svg.onkeydown = (event) => {
    const now = stop ? stops.indexOf(stop) : stops.length - 1;
    const next = { ArrowLeft: now - 1, ArrowRight: now + 1, Home: 0, End: stops.length - 1 }[event.key];
    if (next === undefined || event.altKey || event.metaKey) return;
    event.preventDefault();
    readout.ariaLive = "polite";
    read(stops[next] ?? stop);
  };
  return el("figure.card", caption, svg, readout);
}

const drawCharts = () => document.querySelectorAll("svg.plot").forEach((svg) => svg.draw());
