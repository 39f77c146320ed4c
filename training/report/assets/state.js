// Says what has become of the run, and reloads the page for as long as there may be news.

const RELOAD_MS = 30_000;

const moment = (seconds) => new Date(seconds * 1000).toLocaleString("en-GB", { dateStyle: "long", timeStyle: "short" });

// Returns the state's name, and a message if the state calls for attention.
function judge({ name, reason, written, silence }) {
  const again = "It can be continued from its last checkpoint.";
  if (byId("died") || name === "died") return ["died", `The run has died: its launcher was killed. ${again}`];
  if (name === "failed") return [name, `The run has failed. ${reason}`];
  if (name === "finished" && reason) return [name, `The run has finished. ${reason}`];
  if (name === "stopped") return [name, `The run has stopped. ${reason}`];
  if (["starting", "running"].includes(name) && Date.now() / 1000 - written > silence) {
    return ["silent", `No news since ${moment(written)}. The run has probably died, unless this page is a copy.`];
  }
  return [name, ""];
}

function keepReloading() {
  let touched = 0;
  for (const kind of ["pointerdown", "pointermove", "keydown", "wheel"]) {
    addEventListener(kind, () => (touched = Date.now()), { passive: true });
  }
  const isBrowsing = () => byId("settings").open || byId("slider").valueAsNumber < Number(byId("slider").max);
  setInterval(() => {
    if (Date.now() - touched > RELOAD_MS / 3 && !isBrowsing()) location.reload();
  }, RELOAD_MS);
}

function showState(state, lastTick) {
  const [name, words] = judge(state);
  Object.assign(byId("state"), { textContent: name, hidden: !name });
  byId("state").classList.toggle("caution", Boolean(words));
  Object.assign(byId("ending"), { textContent: words, hidden: !words });
  if (words) document.title = `(${name}) ${document.title}`;
  // The page keeps reloading for a stopped run too, since a scheduler may requeue it.
  const reloads = name && name !== "finished";
  const last = lastTick ? `The last tick ended on ${moment(lastTick)}. ` : "";
  byId("updated").textContent = `${last}${reloads ? "This page reloads itself." : ""}`;
  if (reloads) keepReloading();
}
