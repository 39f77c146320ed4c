// Fills the page from the run's JSON.

function tile(name, value, unit, ...below) {
  const figure = html("dd", { class: "figure" }, value, unit && html("small", {}, ` ${unit}`));
  return html("div", { class: "panel" }, html("dt", {}, name), figure, html("dd", { class: "aside" }, ...below));
}

function showTiles(progress, metrics) {
  const { kimg: done = 0, goal, ticks, elapsed, left, pace, p } = progress;
  const best = metrics.find((chart) => chart.spec.best && chart.series.length === 1);
  const place = best?.spec.best.place;
  const share = goal && (done >= goal ? "Finished" : `${Math.floor((100 * done) / goal)}% of ${kimg(goal)}`);
  byId("tiles").append(
    tile("Progress", kimgNumber(done), "kimg", share, goal && meter(done / goal)),
    tile("Time", elapsed ?? "–", "", left ? `About ${left} left` : ticks),
    tile("Speed", number(pace), pace && "sec/kimg", pace && `${number(1000 / pace)} images a second`),
    best
      ? tile(`Best ${best.spec.title}`, measure(best.series[0].y[place]), "", `At ${kimg(best.x[place])}`)
      : tile("Augmentation", number(p), "", "The current p"),
  );
}

function showHealth({ health, anyCollapsed, withoutBest }) {
  if (health.findings.length) {
    byId("findings").hidden = false;
    byId("findings-title").textContent = `Found in the latest snapshot, at ${kimg(health.kimg)}`;
    byId("findings").append(...health.findings.map(findingNotice));
  }
  byId("passed-over").textContent = withoutBest.length
    ? `No snapshot is the best by ${withoutBest.join(" or ")}, since all that were scored have collapsed.`
    : anyCollapsed
      ? "A collapsed snapshot does not count as the best, whatever its score."
      : "";
}

function showRun(run) {
  document.title = `${run.name} · Training report`;
  byId("name").textContent = run.name;
  byId("subtitle").append(...run.subtitle.map((fact) => html("li", {}, fact)));
  byId("simulated").hidden = !run.simulated;
  byId("warning").textContent = run.warning;
  byId("warning").hidden = !run.warning;

  const changes = run.plan.history.slice(1).map((plan) => plan.kimg);
  const bySnapshot = [...run.metrics, ...run.health.charts];
  const ends = [...run.changes.map((change) => change.kimg), ...bySnapshot.map((spec) => unpack(spec.x).at(-1))];
  const end = Math.max(run.progress.kimg ?? 0, ...changes, ...ends) || 1;
  const charts = (specs) => specs.map((spec) => new Chart(spec, end, changes, run.changes));
  const metrics = charts(run.metrics);
  showTiles(run.progress, metrics);
  showHealth(run);
  showSamples(run.samples);
  showPlan(run.plan);
  showCharts("metrics", metrics);
  showCharts("health", charts(run.health.charts));
  showCharts("training", charts(run.training));
  showCharts("cards", charts(run.cards));
  if (run.ticksPerPoint > 1) {
    byId("thinning").textContent = `Each point is the mean of ${run.ticksPerPoint} ticks, and the band is their range.`;
  }

  const settings = run.settings.flatMap(([name, value]) => [html("dt", {}, name), html("dd", {}, value || "–")]);
  byId("settings").hidden = !settings.length;
  byId("settings").querySelector("dl").append(...settings);
  showChanges(run.changes);
  showState(run.state, run.progress.timestamp);
}

// The mark of a killed launcher is appended after this script, so wait until the whole page has been parsed.
addEventListener("DOMContentLoaded", () => showRun(JSON.parse(byId("run").textContent)));
