// Draws rows on a canvas. Slices narrower than a few pixels are blended into one line of pixels,
// which is then stretched, so a frame costs a few additions for each and no drawing call.

const WIDE_PIXELS = 3;
const DIMMED = 0.18;

class Painter {
  constructor(canvas) {
    this.canvas = canvas;
    this.context = canvas.getContext("2d", { alpha: false });
    this.strip = document.createElement("canvas");
    this.stripContext = this.strip.getContext("2d");
  }

  // Sizes are in CSS pixels. The plot runs from `left` for `width`.
  resize(fullWidth, height, left, width, rowCount) {
    const ratio = this.ratio = window.devicePixelRatio || 1;
    Object.assign(this, { fullWidth, height, left, width });
    this.canvas.width = Math.round(fullWidth * ratio);
    this.canvas.height = Math.round(height * ratio);
    this.columns = this.strip.width = Math.max(1, Math.round(width * ratio));
    this.strip.height = Math.max(1, rowCount);
    this.pixels = this.stripContext.createImageData(this.columns, this.strip.height);
    this.sums = new Float32Array(4 * (this.columns + 1));
    const style = getComputedStyle(this.canvas);
    this.family = style.fontFamily;
    const colours = {};
    this.colour = name => colours[name] ??= style.getPropertyValue(`--${name}`).trim();
    this.channels = TONES.map(name =>
      [1, 3, 5].map(at => parseInt(this.colour(name).slice(at, at + 2), 16)));
  }

  begin(from, to) {
    Object.assign(this, { from, to, scale: this.width / (to - from) });
    this.context.setTransform(this.ratio, 0, 0, this.ratio, 0, 0);
    this.context.textBaseline = "middle";
    this.context.imageSmoothingEnabled = false;
    this.box("page", 0, 0, this.fullWidth, this.height);
  }

  // Kept within the plot, since a canvas misplaces huge coordinates.
  x(time) {
    return this.left + Math.max(0, Math.min(this.width, (time - this.from) * this.scale));
  }

  box(colour, x, y, width, height) {
    this.context.fillStyle = this.colour(colour);
    this.context.fillRect(x, y, width, height);
  }

  setFont(size, weight = 400) {
    this.context.font = `${weight} ${size}px ${this.family}`;
  }

  text(colour, text, x, y, align = "left") {
    this.context.fillStyle = this.colour(colour);
    this.context.textAlign = align;
    this.context.fillText(text, x, y);
  }

  // The text, cut short if need be.
  fit(text, room) {
    const width = this.context.measureText(text).width;
    if (width <= room) return text;
    return `${text.slice(0, Math.max(0, Math.floor((text.length * room) / width) - 2))}…`;
  }

  axis(bottom, gridBottom) {
    const least = 84 / this.scale;
    const power = 10 ** Math.floor(Math.log10(least));
    const step = Math.max(1, power * [1, 2, 5, 10].find(factor => power * factor >= least));
    const [scale, unit] = this.to >= 2e9 ? [1e9, "s"] : this.to >= 2e6 ? [1e6, "ms"] : [1e3, "µs"];
    const decimals = Math.max(0, Math.ceil(Math.log10(scale / step) - 1e-9));
    this.setFont(11);
    for (let time = Math.ceil(this.from / step) * step; time <= this.to; time += step) {
      const x = Math.round(this.x(time));
      this.box("line", x, bottom - 14, 1, gridBottom - bottom + 14);
      const text = `${(time / scale).toFixed(decimals)} ${unit}`;
      if (x + 4 + this.context.measureText(text).width < this.fullWidth)
        this.text("faint", text, x + 4, bottom - 8);
    }
  }

  // Fills line `line` of the strip with the narrow slices, and returns the others.
  blend(track, line, matches) {
    const { sums, columns, from, channels } = this;
    const scale = columns / (this.to - from);
    const wide = [];
    sums.fill(0);
    for (let k = firstAbove(track.end, from); k < track.count && track.start[k] < this.to; k++) {
      const left = Math.max(0, (track.start[k] - from) * scale);
      const right = Math.min(columns, (track.end[k] - from) * scale);
      if (right - left >= WIDE_PIXELS * this.ratio) {
        wide.push(k);
        continue;
      }
      const colour = channels[track.tone[k]];
      // A match must show, however short it is.
      const weight =
        !matches ? 1 : matches[track.item[k]] ? Math.max(1, 1 / (right - left)) : DIMMED;
      for (let column = Math.floor(left); column < right; column++) {
        const cover = weight * (Math.min(right, column + 1) - Math.max(left, column));
        sums[4 * column] += cover * colour[0];
        sums[4 * column + 1] += cover * colour[1];
        sums[4 * column + 2] += cover * colour[2];
        sums[4 * column + 3] += cover;
      }
    }
    const pixels = this.pixels.data;
    for (let at = 0, to = 4 * columns * line; at < 4 * columns; at += 4, to += 4) {
      const cover = sums[at + 3];
      pixels[to + 3] = 255 * cover;
      for (let channel = 0; cover > 0 && channel < 3; channel++)
        pixels[to + channel] = sums[at + channel] / cover;
    }
    return wide;
  }

  slices(rows, matches) {
    const context = this.context;
    const matchesOf = row => (matches && row.isSearched === false ? [] : matches);
    const wide = rows.map((row, line) => this.blend(row.track, line, matchesOf(row)));
    this.stripContext.putImageData(this.pixels, 0, 0);
    this.setFont(11);
    rows.forEach((row, line) => {
      const { track, top, height } = row;
      context.drawImage(this.strip, 0, line, this.columns, 1, this.left, top, this.width, height);
      for (const k of wide[line]) {
        const x = this.x(track.start[k]);
        const width = this.x(track.end[k]) - x;
        const isDimmed = matches && !matchesOf(row)[track.item[k]];
        const touchesNext = (track.start[k + 1] - track.end[k]) * this.scale < 1 &&
          track.tone[k + 1] === track.tone[k];
        context.globalAlpha = isDimmed ? DIMMED : 1;
        this.box(TONES[track.tone[k]], x, top, width - (touchesNext && width > 6 ? 1 : 0), height);
        const caption = height >= 14 && !isDimmed && row.caption(track.item[k], width - 6);
        const ink = TONES[track.tone[k]] === "compute" ? "ink" : "on-slice";
        if (caption) this.text(ink, caption, x + width / 2, top + height / 2 + 0.5, "center");
      }
      context.globalAlpha = 1;
    });
  }

  // Each column of pixels shows its highest value, so that no peak is lost.
  curve(curve, y, floor, stroke, fill) {
    const path = new Path2D();
    const end = Math.min(this.to, curve.end);
    if (curve.count === 0 || end <= this.from) return;
    let k = Math.max(0, firstAbove(curve.time, this.from) - 1);
    let shown = curve.bytes[k];
    path.moveTo(this.left, y(shown));
    for (let x = this.left; x < this.x(end); x++) {
      const until = this.from + (x + 1 - this.left) / this.scale;
      let highest = curve.bytes[k];
      while (k + 1 < curve.count && curve.time[k + 1] <= until)
        highest = Math.max(highest, curve.bytes[++k]);
      if (highest === shown) continue;
      path.lineTo(x, y(shown));
      path.lineTo(x, y(shown = highest));
    }
    path.lineTo(this.x(end), y(shown));
    if (fill) {
      const area = new Path2D(path);
      area.lineTo(this.x(end), floor);
      area.lineTo(this.left, floor);
      this.context.fillStyle = this.colour(fill);
      this.context.fill(area);
    }
    this.context.strokeStyle = this.colour(stroke);
    this.context.lineWidth = 1;
    this.context.stroke(path);
  }

  dashes(colour, y) {
    for (let x = 0; x < this.width; x += 9)
      this.box(colour, this.left + x, Math.round(y), Math.min(5, this.width - x), 1);
  }

  outline(row, k) {
    if (row.track.end[k] < this.from || row.track.start[k] > this.to) return;
    const x = this.x(row.track.start[k]);
    this.context.strokeStyle = this.colour("ink");
    this.context.lineWidth = 2;
    this.context.strokeRect(x - 1, row.top - 1, this.x(row.track.end[k]) - x + 2, row.height + 2);
  }
}
