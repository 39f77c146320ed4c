// Fills the page that compares runs. Each of its `runs` stands for a group of them that differ only in the seed.

// The mean of a group's runs, with their deviation if there are several, and their number if some have no score.
function spread(sample, count) {
  if (!sample) return measure(NaN);
  if (!sample.n) return "collapsed";
  const deviation = sample.std === null ? "" : ` ± ${number(sample.std, 2)}`;
  const collapsed = sample.collapsed ? `, ${sample.collapsed} collapsed` : "";
  return `${measure(sample.mean)}${deviation}${sample.n < count ? ` (n=${sample.n}${collapsed})` : ""}`;
}

function showTable(runs, settings) {
  const metrics = [...new Set(runs.flatMap((run) => Object.keys(run.best)))];
  const columns = [
    ["State", runs.map((run) => run.state)],
    ["kimg", runs.map((run) => run.kimg.map(kimgNumber).join(" to "))],
    ["sec/kimg", runs.map((run) => number(run.pace))],
    ...metrics.map((metric) => [`Best ${metric}`, runs.map((run) => spread(run.best[metric], run.count))]),
    ...settings,
  ];
  const head = ["Run", ...columns.map(([heading]) => heading)].map((heading) => html("th", { scope: "col" }, heading));
  const row = (run, place) =>
    html(
      "tr",
      {},
      html("th", { scope: "row" }, swatch(place), run.name),
      ...columns.map(([heading, cells]) => html("td", { "data-heading": heading }, cells[place])),
    );
  byId("runs").append(html("table", {}, html("thead", {}, html("tr", {}, ...head)), html("tbody", {}, ...runs.map(row))));
  byId("alike").hidden = settings.length > 0 || runs.length < 2;
  byId("bands").hidden = runs.every((run) => run.count === 1);
  byId("collapsed").hidden = !runs.some((run) => Object.values(run.best).some((sample) => sample.collapsed));
}

function showSideBySide(runs) {
  // The grid from before training has no kimg, and must come before the one of kimg 0.
  const at = (sheet) => sheet.kimg ?? -1;
  const stops = [...new Set(runs.flatMap((run) => run.sheets.map(at)))].sort((a, b) => a - b);
  if (!stops.length) return;
  const words = (value) => (value < 0 ? "before training" : `at ${kimg(value)}`);
  const panes = runs.map((run, place) => {
    const [image, when, marks] = [html("img"), html("span", { class: "aside" }), html("span", { class: "marks" })];
    const title = html("h3", { title: run.name }, swatch(place), run.label);
    byId("side-by-side").append(html("figure", {}, html("figcaption", {}, title, when), image, marks));
    return { run, image, when, marks };
  });

  function show(place) {
    byId("slider").value = place;
    byId("moment").textContent = stops[place] < 0 ? "Before training" : kimg(stops[place]);
    byId("slider").setAttribute("aria-valuetext", byId("moment").textContent);
    for (const { run, image, when, marks } of panes) {
      const sheet = run.sheets.findLast((each) => at(each) <= stops[place]);
      const whose = run.sampledSeed === null ? "" : `, seed ${run.sampledSeed}`;
      when.textContent = (sheet ? words(at(sheet)) : "no sheet yet") + whose;
      marks.replaceChildren(...(sheet?.findings ?? []).map(findingBadge));
      image.hidden = !sheet;
      image.alt = `Images of ${run.name} ${when.textContent}`;
      if (sheet) showPicture(image, sheet.id);
    }
  }

  byId("samples").hidden = false;
  byId("slider").max = stops.length - 1;
  byId("slider").oninput = () => show(byId("slider").valueAsNumber);
  show(stops.length - 1);
}

function showComparison({ runs, settings, metrics, training }) {
  const changes = runs.flatMap((run, colour) => run.changes.map((change) => ({ ...change, colour, name: run.label })));
  const lastOf = (spec) => unpack(spec.x).at(-1) ?? 0;
  const end = Math.max(...[...metrics, ...training].map(lastOf), ...changes.map((change) => change.kimg)) || 1;
  const charts = (specs) => specs.map((spec) => new Chart(spec, end, [], changes));
  const count = runs.reduce((sum, run) => sum + run.count, 0);
  byId("name").textContent = `Comparison of ${count} run${count === 1 ? "" : "s"}`;
  showTable(runs, settings);
  showSideBySide(runs);
  showChanges(changes);
  showCharts("metrics", charts(metrics));
  showCharts("training", charts(training));
}

showComparison(JSON.parse(byId("run").textContent));
