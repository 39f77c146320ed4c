// The plan in force, as a table, and the plans before it.

// Each column's heading, the figure that some rank must have for it to appear, and its cell.
const PLAN_COLUMNS = [
  ["Card", "name", (rank) => [swatch(rank.colour), rank.name]],
  ["Rank", "name", (_, place) => [String(place)]],
  ["Reals", "share", (rank) => [number(rank.share)]],
  ["Fakes", "fakes", (rank) => [rank.fakes]],
  ["Micro-batch", "microBatch", (rank) => [number(rank.microBatch)]],
  ["Memory", "memory", (rank) => [measure(rank.memory, " GiB")]],
  ["Predicted", "predicted", (rank) => [measure(rank.predicted, " GiB")]],
  ["Peak", "peak", (rank) => [rank.peak && rank.memory && meter(rank.peak / rank.memory), measure(rank.peak, " GiB")]],
  ["Waiting", "waiting", (rank) => [measure(rank.waiting, "%")]],
];

function planTable(ranks) {
  const columns = PLAN_COLUMNS.filter(([, key]) => ranks.some((rank) => key in rank));
  const cell = ([heading, , content], rank, place) =>
    heading === "Card"
      ? html("th", { scope: "row" }, ...content(rank, place))
      : html("td", { "data-heading": heading }, ...content(rank, place));
  return html(
    "table",
    { "aria-labelledby": "plan-title" },
    html("thead", {}, html("tr", {}, ...columns.map(([heading]) => html("th", { scope: "col" }, heading)))),
    html("tbody", {}, ...ranks.map((rank, place) => html("tr", {}, ...columns.map((c) => cell(c, rank, place))))),
  );
}

function planHistory(history) {
  const entries = history.flatMap((plan) => [
    html("dt", {}, `From ${kimg(plan.kimg)}`),
    html("dd", {}, plan.cards, plan.reason && html("span", { class: "aside" }, plan.reason)),
  ]);
  const summary = html("summary", {}, `All ${history.length} plans, divided by dashed lines in the charts`);
  return html("details", history.length <= 4 ? { open: "" } : {}, summary, html("dl", {}, ...entries));
}

function showPlan({ ranks, simulated, notes, history }) {
  const since = history.length ? ` since ${kimg(history.at(-1).kimg)}` : "";
  byId("stand-ins").hidden = !simulated;
  byId("cards").hidden = !ranks.length;
  fill(byId("plan"), {}, [
    html("h3", { id: "plan-title" }, `The plan${since}`),
    planTable(ranks),
    notes.length && html("ul", { class: "aside" }, ...notes.map((note) => html("li", {}, note))),
    history.length && planHistory(history),
  ]);
}
