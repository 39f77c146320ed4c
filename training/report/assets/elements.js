"use strict";
// Making elements and wording numbers. Strings only ever become text nodes, never markup.

const byId = (id) => document.getElementById(id);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.filter(Boolean));
  return node;
}

const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// There are eight colours. Further lines use them again, with dashes.
const pen = (colour) => `pen${colour % 8}${colour >= 8 ? " dashed" : ""}`;

const swatch = (colour) => html("span", { class: `swatch ${pen(colour)}` });

function number(value, digits = 3) {
  if (!Number.isFinite(value)) return "–";
  const size = Math.abs(value);
  const rounding = size >= 10 ** digits ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: digits };
  const text =
    size >= 1e7 || (size > 0 && size < 1e-4)
      ? Number(value.toPrecision(digits)).toExponential()
      : (value || 0).toLocaleString("en", rounding); // The "|| 0" turns -0 into 0.
  return text.replaceAll("-", "−");
}

const kimgNumber = (value) => number(value, value < 1 ? 3 : 4);

const kimg = (value) => `${kimgNumber(value)}\u00a0kimg`;

function measure(value, unit = "") {
  if (!Number.isFinite(value)) return "–";
  return (unit === "%" ? value.toFixed(1) : number(value, unit ? 3 : 4)) + unit;
}

function meter(part) {
  const bar = html("span");
  bar.style.width = `${100 * Math.min(part, 1)}%`;
  return html("span", { class: "meter", "aria-hidden": true }, bar);
}

// Returns one of the pictures that the page holds, by its id.
const pictureUrl = (id) => byId(id).content.firstChild.getAttribute("src");

function showPicture(image, id) {
  // Small samples are enlarged, and should show their pixels rather than a blur.
  image.onload = () => image.classList.toggle("crisp", image.naturalWidth <= 256);
  image.src = pictureUrl(id);
}

// Lists changes of settings: [{kimg, text}], with a `colour` and `name` where there are several runs.
function showChanges(changes) {
  const entries = changes.flatMap((change) => [
    html("dt", {}, change.name && swatch(change.colour), `At ${kimg(change.kimg)}`),
    html("dd", {}, change.name && `${change.name}: `, change.text),
  ]);
  byId("changes").hidden = !changes.length;
  byId("changes").querySelector("dl").append(...entries);
}
