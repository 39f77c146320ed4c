// The sample sheets, and the slider that moves through them.

const FRAME_MS = 300;

function showSheet(figure, file) {
  showPicture(figure.querySelector("img"), file);
  figure.querySelector("a").href = file;
}

function showSamples({ fakes, total, reals, augmented }) {
  byId("samples").hidden = !fakes.length && !reals && !augmented;
  byId("reals").hidden = !reals;
  byId("fakes").hidden = !fakes.length;
  byId("player").hidden = fakes.length < 2;
  byId("augmented").hidden = !augmented;
  if (reals) showSheet(byId("reals"), reals);
  if (augmented) showSheet(byId("augmented"), augmented);
  if (!fakes.length) return;
  const kept = total > fakes.length ? ` The slider holds ${fakes.length} of the ${number(total)} sheets.` : "";
  const seen = augmented ? " The augmented reals are as the discriminator saw them at the latest snapshot." : "";
  byId("samples-note").textContent = `The same latents throughout the run.${kept}${seen}`;

  const [slider, play] = [byId("slider"), byId("play")];
  let timer = null;

  function show(place) {
    const sheet = fakes[place];
    const moment = sheet.kimg === null ? "before training" : `at ${kimg(sheet.kimg)}`;
    const best = sheet.bestIn.length ? `Best ${sheet.bestIn.join(", ")}` : "";
    slider.value = place;
    slider.setAttribute("aria-valuetext", [moment, best, ...sheet.findings].filter(Boolean).join(", "));
    byId("moment").textContent = moment;
    const badge = best && html("span", { class: "badge", title: best }, best);
    byId("marks").replaceChildren(badge, ...sheet.findings.map(findingBadge));
    byId("fakes").querySelector("img").alt = `Generated images ${moment}`;
    showSheet(byId("fakes"), sheet.file);
  }

  function pause() {
    clearInterval(timer);
    timer = null;
    play.textContent = "Play";
  }

  function advance() {
    show((slider.valueAsNumber + 1) % fakes.length);
    if (slider.valueAsNumber === fakes.length - 1) pause();
  }

  play.onclick = () => {
    if (timer) return pause();
    timer = setInterval(advance, FRAME_MS);
    play.textContent = "Pause";
    advance();
  };
  slider.oninput = () => {
    pause();
    show(slider.valueAsNumber);
  };
  slider.max = fakes.length - 1;
  show(fakes.length - 1);
}
