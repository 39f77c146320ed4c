// A line chart over kimg. Its legend is also its read-out, so nothing covers the lines or leaves a small screen.
//
//   title, hint, unit
//   x, series: [{name, colour, y, low, high}]   numbers in a string, with spaces between
//   span: [y, ...]                              values that the axis must include
//   log                                         the axis may be logarithmic
//   sparse                                      lines cross missing values
//   hold                                        a missing value reads as the one before it, until the line ends
//   levels: [y, ...]                            horizontal rules
//   changes                                     vertical rules where the plan changed
//   best: {place, snapshot, kept}               the point to mark
//   alarms: [place, ...]                        the points of the first line at which there was a finding

const HEIGHT = 200;
const MARGIN = { top: 10, right: 14, bottom: 36 };
const MAX_DOTS = 40;

const unpack = (text) => (text ? text.split(" ").map(Number) : []);

const column = (x, kind) => svg("path", { class: kind, d: `M${x},${MARGIN.top}V${HEIGHT - MARGIN.bottom}` });

function mark(x, colour) {
  const flag = svg("path", { class: "flag", d: `M${x - 4},${MARGIN.top - 7}h8l-4,7z` });
  return svg("g", { class: `mark ${colour === undefined ? "" : pen(colour)}` }, column(x, "pole"), flag);
}

class Chart {
  // `end` is the kimg where all the page's charts end, and `planChanges` those where a new plan began.
  // `marks` are the changes of settings: [{kimg, colour}], where a colour ties one to that line.
  constructor(spec, end, planChanges, marks) {
    Object.assign(this, { spec, end, marks, rules: spec.changes ? planChanges : [], x: unpack(spec.x) });
    this.series = spec.series
      .map((line) => ({ ...line, y: unpack(line.y), low: unpack(line.low), high: unpack(line.high), shown: true }))
      .filter((line) => line.y.some(Number.isFinite));
    this.last = this.x.length - 1;
    const known = (_, place) => !spec.sparse || this.series.some((line) => Number.isFinite(line.y[place]));
    this.latest = this.x.findLastIndex(known);
  }

  mount(parent) {
    const { title, hint, best, alarms } = this.spec;
    this.moment = html("span", { class: "moment" });
    // To a screen reader the plot is a slider over time, whose value is the read-out.
    this.plot = html("div", {
      class: "plot",
      tabindex: 0,
      role: "slider",
      "aria-label": `Chart: ${title}`,
      "aria-valuemin": 0,
      "aria-valuemax": this.last,
    });
    const caption = html("figcaption", {}, html("h3", {}, title), this.moment, hint && html("p", {}, hint));
    const legend = html("div", { class: "legend" }, ...this.series.map((line) => this.legendEntry(line)));
    const alarm = alarms?.length && html("p", { class: "best-note" }, html("span", { class: "diamond" }), "A finding");
    parent.append(html("figure", { class: "panel chart" }, caption, this.plot, legend, best && this.bestNote(), alarm));
    this.listen();
    new ResizeObserver(() => this.draw()).observe(this.plot);
  }

  legendEntry(line) {
    line.readOut = html("b");
    const parts = [swatch(line.colour), html("span", { class: "label" }, line.name), line.readOut];
    if (this.series.length === 1) return html("div", {}, ...parts);
    const button = html("button", { type: "button", "aria-pressed": true, title: line.name }, ...parts);
    button.onclick = () => {
      button.setAttribute("aria-pressed", (line.shown = !line.shown));
      this.draw();
    };
    return button;
  }

  bestNote() {
    const { snapshot, kept } = this.spec.best;
    const name = kept ? html("a", { href: encodeURIComponent(snapshot) }, snapshot) : `${snapshot} (deleted)`;
    return html("p", { class: "best-note" }, html("span", { class: "ring" }), "Best: ", name);
  }

  listen() {
    const { plot, x } = this;
    plot.onpointerdown = plot.onpointermove = (event) => {
      const distance = (place) => Math.abs(this.px(x[place]) - (event.clientX - plot.getBoundingClientRect().left));
      this.point(x.reduce((nearest, _, place) => (distance(place) < distance(nearest) ? place : nearest), 0));
    };
    // On a touch screen the chosen point stays selected, so that it can be read once the finger is lifted.
    plot.onpointerleave = (event) => event.pointerType === "touch" || this.point(null);
    plot.onblur = () => this.point(null);
    plot.onkeydown = (event) => {
      const leap = Math.ceil(x.length / 10);
      const moves = { ArrowLeft: -1, ArrowRight: 1, PageDown: -leap, PageUp: leap, Home: -x.length, End: x.length };
      if (!(event.key in moves) || event.altKey || event.metaKey) return;
      event.preventDefault();
      this.point(Math.max(0, Math.min(this.place + moves[event.key], this.last)));
    };
  }

  draw() {
    const { span = [], log, levels = [], best, alarms = [] } = this.spec;
    const width = this.plot.clientWidth;
    const shown = this.series.filter((line) => line.shown);
    const scale = scaleFor([...span, ...shown.flatMap((line) => [...line.y, ...line.low, ...line.high])], log);
    const left = Math.max(34, 10 + 6.5 * Math.max(...scale.ticks.map((tick) => number(tick, 6).length)));
    const [right, bottom] = [width - MARGIN.right, HEIGHT - MARGIN.bottom];
    const across = kimgScale(this.end, Math.max(2, (right - left) / 60));
    const px = (this.px = (value) => left + across.part(value) * (right - left));
    const py = (this.py = (value) => bottom - scale.part(value) * (bottom - MARGIN.top));

    const label = (x, y, anchor, text) => svg("text", { x, y, "text-anchor": anchor }, text);
    const row = (y, kind) => svg("path", { class: kind, d: `M${left},${y}H${right}` });
    const parts = [
      scale.ticks.map((y) => [row(py(y), "grid"), label(left - 7, py(y) + 4, "end", number(y, 6))]),
      row(bottom, "axis"),
      across.ticks.map((x) => [
        svg("path", { class: "axis", d: `M${px(x)},${bottom}v4` }),
        label(Math.min(px(x), width - 3.3 * number(x, 6).length), bottom + 17, "middle", number(x, 6)),
      ]),
      label((left + right) / 2, HEIGHT - 4, "middle", "kimg"),
      scale.log && label(0, HEIGHT - 4, "start", "log scale"),
      levels.map((y) => row(py(y), "rule")),
      this.rules.map((x) => column(px(x), "rule")),
      this.marks
        .filter(({ colour }) => colour === undefined || shown.some((line) => line.colour === colour))
        .map(({ kimg, colour }) => mark(px(kimg), colour)),
      shown.map((line) => this.trace(line)),
      this.diamonds(alarms),
      best && this.dots(best.place, 7, "best"),
      (this.cursor = svg("g")),
    ];
    this.plot.replaceChildren(svg("svg", { width, height: HEIGHT, "aria-hidden": true }, ...parts.flat(2)));
    this.point(null);
  }

  trace(line) {
    const runs = [[]];
    line.y.forEach((value, place) => {
      if (Number.isFinite(value)) runs.at(-1).push(place);
      else if (!this.spec.sparse) runs.push([]);
    });
    const at = (values) => (place) => `${this.px(this.x[place]).toFixed(1)},${this.py(values[place]).toFixed(1)}`;
    const path = (kind, parts, trace) => svg("path", { class: kind, d: parts.map((p) => `M${trace(p)}`).join("") });
    const long = runs.filter((run) => run.length > 1);
    const dotted = runs.filter((run) => run.length === 1 || (this.spec.hold ? run : this.x).length <= MAX_DOTS).flat();
    const band = (run) => [...run.map(at(line.high)), ...run.map(at(line.low)).reverse()].join(" ");
    return svg(
      "g",
      { class: pen(line.colour) },
      line.low.length && path("band", long, band),
      // The band of a lone point has no width, so it is drawn as a bar.
      line.low.length && path("whiskers", runs.filter((run) => run.length === 1), band),
      path("line", long, (run) => run.map(at(line.y)).join(" ")),
      path("dots", dotted, (place) => `${at(line.y)(place)}h0`),
    );
  }

  diamonds(places) {
    const [{ y, shown }] = this.series;
    return places
      .filter((place) => shown && Number.isFinite(y[place]))
      .map((place) => `M${this.px(this.x[place])},${this.py(y[place]) - 5}l5,5l-5,5l-5,-5z`)
      .map((d) => svg("path", { class: "alarm", d }));
  }

  dots(place, r, kind) {
    return this.series
      .filter((line) => line.shown && Number.isFinite(line.y[place]))
      .map((line) => {
        const [cx, cy] = [this.px(this.x[place]), this.py(line.y[place])];
        return svg("circle", { class: `${kind} ${pen(line.colour)}`, cx, cy, r });
      });
  }

  // Shows the values at an index of `x` in the legend. With null it shows the latest, and hides the cursor.
  point(chosen) {
    const place = (this.place = chosen ?? this.latest);
    this.moment.textContent = this.spec.hold && chosen === null ? "latest" : kimg(this.x[place]);
    for (const line of this.series) {
      const holds = this.spec.hold && (chosen === null || line.y.findLastIndex(Number.isFinite) >= place);
      const value = holds ? line.y.slice(0, place + 1).findLast(Number.isFinite) : line.y[place];
      line.readOut.textContent = measure(value, this.spec.unit);
    }
    const spoken = this.series.map((line) => `${line.name} ${line.readOut.textContent}`).join(", ");
    this.plot.setAttribute("aria-valuenow", place);
    this.plot.setAttribute("aria-valuetext", `${this.moment.textContent}: ${spoken}`);
    const hair = column(this.px(this.x[place]), "axis");
    this.cursor.replaceChildren(...(chosen === null ? [] : [hair, ...this.dots(place, 4, "chosen")]));
  }
}

function showCharts(id, charts) {
  const drawable = charts.filter((chart) => chart.series.length);
  if (drawable.length) byId(id).hidden = false;
  for (const chart of drawable) chart.mount(byId(id).querySelector(".charts"));
}
