// Fills the page of diagnose.py from its JSON.

const FIRST_MATCHES = 12;
// Pictures of up to this side are enlarged, and should show their pixels rather than a blur.
const MAX_CRISP_SIDE = 96;

const percent = (share) => `${number(100 * share, share < 0.1 ? 2 : 3)}%`;

const listed = (words, type = "conjunction") => new Intl.ListFormat("en-GB", { type }).format(words);

// A name in a script that runs from right to left must not reorder the words around it.
const isolated = (text) => html("bdi", {}, text);

const clipped = (text) => html("span", { class: "name", title: text }, isolated(text));

function showVerdict(findings, figures, hasNotes) {
  const values = { collapse: figures.variety, copies: figures.copies, leak: figures.leak };
  const unchecked = Object.keys(values).filter((name) => values[name] === null);
  const checked = Object.keys(values).filter((name) => values[name] !== null);
  const clear = checked.length ? `No sign of ${listed(checked, "disjunction")}` : "Nothing could be checked";
  const found = listed(findings.map((finding) => finding.name));
  byId("verdict-title").textContent = found ? `Found: ${found}` : clear;
  const caveats = [
    !found && checked.length && "That is no proof of quality: blurred or malformed images pass these checks too. ",
    unchecked.length && `Not checked: ${listed(unchecked)}. `,
    hasNotes && html("a", { href: "#notes" }, "See also the notes below."),
  ];
  fill(byId("caveat"), {}, caveats);
  byId("verdict").classList.toggle("panel", !found);
  byId("verdict").append(...findings.map(findingNotice));
}

function showFigures(figures, findings) {
  function tile(title, finding, [fakes, reals], spell, meaning) {
    const badge = findings.some(({ name }) => name === finding) && html("span", { class: "badge caution" }, "Finding");
    const bar = (name, value, colour) => [
      html("span", {}, name),
      html("span", { class: pen(colour) }, meter(value / Math.max(1, fakes))),
      html("b", {}, value === null ? "–" : spell(value)),
    ];
    return html(
      "div",
      { class: "panel" },
      html("dt", {}, title, badge),
      html("dd", { class: "figure" }, fakes === null ? "Not checked" : spell(fakes)),
      html("dd", { class: "aside" }, meaning),
      fakes !== null && html("dd", { class: "bars" }, ...bar("Generated", fakes, 1), ...bar("Real", reals, 0)),
    );
  }

  const { variety, copies, copiesAmongReals, leak, leakAmongReals, leakKind } = figures;
  const mostly = leak && leakKind ? `, most often ${leakKind}` : "";
  byId("figures").append(
    tile("Variety", "collapse", [variety, 1], (value) => value.toFixed(2), "How far apart the images are"),
    tile("Copies", "copies", [copies, copiesAmongReals], percent, "Images that copy a training image"),
    tile("Leak", "leak", [leak, leakAmongReals], percent, `Images that look augmented${mostly}`),
  );
}

function picture({ id, width, height }, alt) {
  const crisp = Math.max(width, height) <= MAX_CRISP_SIDE;
  return html("img", { src: pictureUrl(id), width, height, alt, class: crisp ? "crisp" : "" });
}

const captioned = (image, ...lines) => html("figure", {}, image, html("figcaption", {}, ...lines));

const generated = (fake, seed) => captioned(picture(fake, `The image of seed ${seed}`), html("b", {}, "Fake"));

const trainedOn = (real, name, ...lines) =>
  captioned(picture(real, "A training image"), ...lines, clipped(name));

// A generated image with training images beside it. Enlarging it also shows long names in full.
function strip(heading, figures) {
  const button = html("button", { type: "button", class: "enlarge", "aria-expanded": false }, "Enlarge");
  const header = html("header", {}, ...heading, button);
  const panel = html("article", { class: "panel strip" }, header, html("div", {}, ...figures));
  button.onclick = () => {
    const enlarged = panel.classList.toggle("enlarged");
    button.setAttribute("aria-expanded", enlarged);
    button.textContent = enlarged ? "Shrink" : "Enlarge";
    panel.scrollIntoView({ block: "nearest" });
  };
  return panel;
}

// Shows a section for strips of `columns` pictures like `first`, and returns the element that takes them.
function stripsOf(id, first, columns) {
  const strips = byId(id).querySelector(".strips");
  // Both sides are multiples of 32, so that the pixels of a small image all come out the same size.
  const side = Math.max(first.width, first.height) <= 32 ? 96 : 192;
  strips.style.setProperty("--side", `${Math.max(side * Math.min(first.width / first.height, 1), 64)}px`);
  strips.style.setProperty("--columns", columns);
  byId(id).hidden = false;
  return strips;
}

function showLeaks(leaks) {
  if (!leaks.length) return;
  const leakStrip = ({ seed, fake, change, name, real }) => {
    const figures = [generated(fake, seed), trainedOn(real, name, html("b", {}, "Real"))];
    return fill(strip([html("h3", {}, `Seed ${seed}`)], figures), {}, [html("p", { class: "change" }, change)]);
  };
  stripsOf("leaks", leaks[0].fake, 2).append(...leaks.map(leakStrip));
}

function matchStrip({ seed, label, fake, isCopy, neighbours }) {
  const heading = [
    html("h3", {}, `Seed ${seed}`),
    isCopy && html("span", { class: "badge caution" }, "Copy"),
    label !== null && clipped(label),
  ];
  const reals = neighbours.map(({ name, real, flipped, distance }) => {
    const away = html("b", { title: "Distance" }, distance?.toFixed(2) ?? "–");
    return trainedOn(real, name, away, flipped && " flipped");
  });
  const panel = strip(heading, [generated(fake, seed), ...reals]);
  panel.classList.toggle("copy", isCopy);
  return panel;
}

function showMatches(matches, fakes) {
  if (!matches.length) return;
  const strips = stripsOf("matches", matches[0].fake, 1 + Math.max(...matches.map((each) => each.neighbours.length)));
  const some = matches.length < fakes ? `The ${matches.length} closest of the ${number(fakes)}` : "The";
  byId("matches-count").textContent = `${some} generated images, the closest first.`;
  strips.append(...matches.slice(0, FIRST_MATCHES).map(matchStrip));
  Object.assign(byId("more"), { textContent: `Show all ${matches.length}`, hidden: matches.length <= FIRST_MATCHES });
  byId("more").onclick = () => {
    strips.append(...matches.slice(FIRST_MATCHES).map(matchStrip));
    byId("more").hidden = true;
    strips.children[FIRST_MATCHES].querySelector("button").focus({ preventScroll: true });
  };
}

function showMosaic(id, pictures, alt) {
  byId(id).hidden = !pictures.length;
  if (pictures.length) byId("variety").hidden = false;
  const mosaic = fill(byId(id).querySelector(".mosaic"), { role: "img", "aria-label": alt }, []);
  mosaic.append(...pictures.map((each) => picture(each, "")));
}

function showHistory(specs, at) {
  const end = Math.max(at ?? 0, ...specs.map((spec) => unpack(spec.x).at(-1))) || 1;
  byId("flag-note").hidden = at === null;
  showCharts("health", specs.map((spec) => new Chart(spec, end, [], at === null ? [] : [{ kimg: at }])));
}

function showDiagnosis(found) {
  document.title = `${found.name} · Diagnosis`;
  byId("name").append(" of ", isolated(found.name));
  const facts = [found.kimg !== null && `At ${kimg(found.kimg)}`, ...found.subtitle].filter(Boolean);
  byId("subtitle").append(...facts.map((fact) => html("li", {}, fact)));
  showVerdict(found.findings, found.figures, found.notes.length > 0);
  showFigures(found.figures, found.findings);
  showLeaks(found.leaks);
  showMatches(found.matches, found.fakes);
  showMosaic("fakes", found.someFakes, "Generated images");
  showMosaic("reals", found.someReals, "Images from the dataset");
  showHistory(found.history, found.kimg);
  byId("notes").hidden = !found.notes.length;
  byId("notes").querySelector("ul").append(...found.notes.map((note) => html("li", {}, note)));
  const source = (name, path) => html("p", {}, `${name}: `, isolated(path));
  byId("sources").append(source("Network", found.network), source("Data", found.data));
}

showDiagnosis(JSON.parse(byId("run").textContent));
