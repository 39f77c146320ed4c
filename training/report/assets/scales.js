// Axes. A scale has round `ticks`, and `part(value)` runs from 0 to 1 along it.

function roundStep(rough) {
  const power = 10 ** Math.floor(Math.log10(rough));
  return power * [1, 2, 2.5, 5, 10].find((factor) => factor * power >= rough * 0.999);
}

const integers = (first, last) => Array.from({ length: last - first + 1 }, (_, n) => first + n);

function kimgScale(end, count) {
  const step = roundStep(end / count);
  return { ticks: integers(0, Math.floor(end / step + 1e-9)).map((n) => n * step), part: (value) => value / end };
}

function linearScale(low, high) {
  if (high - low <= Math.abs(high) * 1e-4) {
    const margin = Math.abs(high) / 10;
    [low, high] = margin ? [low - margin, high + margin] : [0, 1];
  }
  const step = roundStep((high - low) / 4);
  const [first, last] = [Math.floor(low / step + 1e-9), Math.ceil(high / step - 1e-9)];
  const ticks = integers(first, last).map((n) => n * step);
  return { ticks, part: (value) => (value / step - first) / (last - first) };
}

function logScale(low, high) {
  const [first, last] = [Math.floor(Math.log10(low)), Math.ceil(Math.log10(high))];
  const decades = Math.log10(high / low);
  const factors = decades < 1.8 ? [1, 2, 5] : decades < 3 ? [1, 3] : [1];
  const stride = Math.ceil((last - first) / 6);
  const marks = integers(Math.floor(first / stride), Math.ceil(last / stride)).flatMap((n) =>
    factors.map((factor) => factor * 10 ** (n * stride)),
  );
  // Keep one mark beyond the values on either side.
  const ticks = marks.filter((_, n) => !(marks[n + 1] <= low) && !(marks[n - 1] >= high));
  return { ticks, part: (value) => Math.log(value / ticks[0]) / Math.log(ticks.at(-1) / ticks[0]), log: true };
}

// A log scale only where it helps: for positive values that lie far apart.
function scaleFor(values, mayBeLog) {
  const known = values.filter(Number.isFinite);
  if (!known.length) return linearScale(0, 1);
  const [low, high] = [known.reduce((a, b) => Math.min(a, b)), known.reduce((a, b) => Math.max(a, b))];
  return mayBeLog && low > 0 && high / low > 20 ? logScale(low, high) : linearScale(low, high);
}
