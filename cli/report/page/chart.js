// Rows over one axis of time, which mouse, touch and keyboard can zoom and pan.
//
// A row has a `height`, perhaps a `gap` below it, and is one of:
//   { heading, aside }
//   { label, track, caption(item, room), describe(k) }, which a search dims throughout if
//     its `isSearched` is false
//   { label, paint(painter, row), describeAt(time) }

const AXIS_HEIGHT = 24;
const ROW_GAP = 4;
const LEAST_SPAN_NS = 20;
const CHART_KEYS = "← → pan, + − zoom, 0 fits, N and P step along a row, ↑ ↓ change row, " +
  "Enter zooms to the selection";

const CHARACTER_PIXELS = 6.4;

function shortened(text, room) {
  const length = Math.floor(room / CHARACTER_PIXELS);
  if (text.length <= length) return text;
  return length >= 6 ? `${text.slice(0, length - 1)}…` : "";
}

const spanOf = (track, k) =>
  `${formatNs(track.end[k] - track.start[k])}, from ${formatNs(track.start[k])}`;

class Chart {
  constructor(label, onSelect = () => {}) {
    this.canvas = withAttributes(el("canvas"), {
      tabindex: 0, role: "application", "aria-label": `${label}. Keys: ${CHART_KEYS}.`,
    });
    Object.assign(this, { onSelect, rows: [], end: 0, from: 0, to: 1, pointers: new Map() });
    this.selection = this.matches = null;
    this.painter = new Painter(this.canvas);
    this.listen();
    new ResizeObserver(() => this.layOut()).observe(this.canvas);
    addEventListener("themechange", () => this.layOut());
  }

  // Keeps the view if the axis is as long as before.
  show(rows, end) {
    end = Math.max(end, LEAST_SPAN_NS);
    if (end !== this.end) Object.assign(this, { end, from: 0, to: end });
    this.rows = rows;
    this.tracks = rows.filter(row => row.track);
    this.selection = this.matches = null;
    this.height = AXIS_HEIGHT;
    for (const row of rows) {
      row.top = this.height;
      this.height += row.height + (row.gap ?? ROW_GAP);
    }
    this.height += 6;
    this.canvas.style.height = `${this.height + 2}px`;
    this.layOut();
  }

  layOut() {
    const width = this.canvas.clientWidth;
    if (!width || !this.rows.length) return;
    const left = width < 600 ? 72 : 112;
    this.painter.resize(width, this.height, left, Math.max(1, width - left - 12),
      this.tracks.length);
    this.draw();
  }

  redraw() {
    this.frame ??= requestAnimationFrame(() => {
      this.frame = null;
      this.draw();
    });
  }

  draw() {
    const painter = this.painter;
    if (!painter.pixels) return;
    painter.begin(this.from, this.to);
    painter.axis(AXIS_HEIGHT - 2, this.height);
    for (const row of this.rows) {
      const middle = row.top + row.height / 2;
      if (row.heading) {
        painter.box("panel", 0, row.top + 2, painter.fullWidth, row.height - 4);
        painter.setFont(12, 650);
        painter.text("ink", row.heading, 10, middle);
        const x = 20 + painter.context.measureText(row.heading).width;
        painter.setFont(12);
        painter.text("faint", painter.fit(row.aside, painter.fullWidth - x - 6), x, middle);
      } else {
        painter.setFont(painter.left < 100 ? 10 : 12);
        painter.text("faint", painter.fit(row.label, painter.left - 14), 10, middle);
        row.paint?.(painter, row);
      }
    }
    painter.slices(this.tracks, this.matches);
    for (const [row, k] of this.selection?.twins ?? []) painter.outline(row, k);
  }

  setView(from, span) {
    span = Math.min(this.end, Math.max(LEAST_SPAN_NS, span));
    this.from = Math.max(0, Math.min(this.end - span, from));
    this.to = this.from + span;
    this.redraw();
  }

  get span() {
    return this.to - this.from;
  }

  zoom(factor, around = this.focusTime()) {
    const span = Math.min(this.end, Math.max(LEAST_SPAN_NS, this.span / factor));
    this.setView(around - ((around - this.from) * span) / this.span, span);
  }

  zoomTo(start, end, margins = 3) {
    const span = Math.max(LEAST_SPAN_NS, (end - start) * (1 + 2 * margins));
    this.setView((start + end - span) / 2, span);
  }

  // The selection's middle if it is in view, else the view's.
  focusTime() {
    const { row, k } = this.selection ?? {};
    const time = row && (row.track.start[k] + row.track.end[k]) / 2;
    return time >= this.from && time <= this.to ? time : (this.from + this.to) / 2;
  }

  // Rows with the same `items` share their numbering, so the item is outlined in all of them.
  select(row, k) {
    const twins = !row ? [] : this.tracks
      .filter(other => other.items === row.items)
      .map(other => [other, other === row ? k : other.track.item.indexOf(row.track.item[k])])
      .filter(([, at]) => at >= 0);
    this.selection = row ? { row, k, twins } : null;
    this.onSelect(this.selection);
    this.redraw();
  }

  reveal(row, k) {
    this.select(row, k);
    const [start, end] = [row.track.start[k], row.track.end[k]];
    if (end <= this.from || start >= this.to) this.setView((start + end - this.span) / 2,
      this.span);
  }

  step(slices, rows) {
    const filled = this.tracks.filter(row => row.track.count);
    const { row, k } = this.selection ?? {};
    if (!filled.length) return;
    if (row && slices) return this.reveal(row,
      Math.max(0, Math.min(row.track.count - 1, k + slices)));
    const next = row ? filled[filled.indexOf(row) + rows] ?? row : filled[0];
    this.reveal(next, next.track.near(row ? this.focusTime() : this.from, Infinity));
  }

  timeAt(clientX) {
    const x = clientX - this.canvas.getBoundingClientRect().left - 1 - this.painter.left;
    return this.from + (x / this.painter.width) * this.span;
  }

  hit({ clientX, clientY }) {
    const y = clientY - this.canvas.getBoundingClientRect().top - 1;
    const time = this.timeAt(clientX);
    const row = this.rows.find(each => y >= each.top - 1 && y < each.top + each.height + 1);
    if (!row || time < this.from || time > this.to) return { k: -1 };
    return { row, time, k: row.track?.near(time, (3 * this.span) / this.painter.width) ?? -1 };
  }

  hover(event) {
    const { row, time, k } = this.hit(event);
    this.canvas.classList.toggle("over-slice", k >= 0);
    showTip(k >= 0 ? row.describe(k) : row?.describeAt?.(time), event);
  }

  drag(event) {
    const pointer = this.pointers.get(event.pointerId);
    const other = [...this.pointers.values()].find(each => each !== pointer);
    if (!pointer.hasMoved && Math.abs(event.clientX - pointer.x) < 4) return;
    if (other) {
      const reach = x => Math.max(20, Math.abs(x - other.x));
      this.zoom(reach(event.clientX) / reach(pointer.x), this.timeAt(other.x));
      other.hasMoved = true;
    } else {
      this.setView(this.from + this.timeAt(pointer.x) - this.timeAt(event.clientX), this.span);
    }
    Object.assign(pointer, { x: event.clientX, hasMoved: true });
    this.canvas.classList.add("dragged");
    showTip(null);
  }

  release(event) {
    const pointer = this.pointers.get(event.pointerId);
    this.pointers.delete(event.pointerId);
    this.canvas.classList.remove("dragged");
    if (event.type !== "pointerup" || !pointer || pointer.hasMoved) return;
    const { row, k } = this.hit(event);
    this.select(k >= 0 ? row : null, k);
  }

  // The wheel scrolls the page until the chart has been clicked, so that a reader is not trapped.
  wheel(event) {
    const pixels = event.deltaMode ? 16 : 1;
    if (Math.abs(event.deltaX) > Math.abs(event.deltaY))
      this.setView(this.from + (pixels * event.deltaX * this.span) / this.painter.width, this.span);
    else if (event.ctrlKey || event.metaKey || document.activeElement === this.canvas)
      this.zoom(Math.exp((-pixels * event.deltaY) / 250), this.timeAt(event.clientX));
    else return;
    event.preventDefault();
    showTip(null);
  }

  zoomToSelection() {
    const { row, k } = this.selection ?? {};
    if (row) this.zoomTo(row.track.start[k], row.track.end[k]);
  }

  press(event) {
    const zoomIn = () => this.zoom(1.5);
    const action = {
      arrowleft: () => this.setView(this.from - this.span / 8, this.span),
      arrowright: () => this.setView(this.from + this.span / 8, this.span),
      arrowup: () => this.step(0, -1),
      arrowdown: () => this.step(0, 1),
      "+": zoomIn,
      "=": zoomIn,
      "-": () => this.zoom(1 / 1.5),
      0: () => this.setView(0, this.end),
      n: () => this.step(1, 0),
      p: () => this.step(-1, 0),
      enter: () => this.zoomToSelection(),
      escape: () => (this.selection ? this.select(null) : this.canvas.blur()),
    }[event.key.toLowerCase()];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action();
  }

  listen() {
    const on = (name, handle) => this.canvas.addEventListener(name, handle, { passive: false });
    on("pointerdown", event => {
      if (event.button !== 0) return;
      this.canvas.setPointerCapture(event.pointerId);
      this.pointers.set(event.pointerId, { x: event.clientX, hasMoved: false });
    });
    on("pointermove",
      event => (this.pointers.has(event.pointerId) ? this.drag(event) : this.hover(event)));
    on("pointerup", event => this.release(event));
    on("pointercancel", event => this.release(event));
    on("pointerleave", () => showTip(null));
    on("dblclick", () => this.zoomToSelection());
    on("wheel", event => this.wheel(event));
    on("keydown", event => this.press(event));
  }

  zoomButtons() {
    return el("span.zoom",
      button("button", "−", () => this.zoom(1 / 2), "Zoom out"),
      button("button", "+", () => this.zoom(2), "Zoom in"),
      button("button", "Fit", () => this.setView(0, this.end)));
  }
}

function showTip(lines, event) {
  const tip = document.getElementById("tip");
  tip.hidden = !lines;
  if (!lines) return;
  tip.replaceChildren(...lines.map((line, k) => el("div", el(k ? "span" : "b", line))));
  const x = Math.max(4, Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 20));
  const y = event.clientY + (event.clientY + tip.offsetHeight + 24 > innerHeight
    ? -tip.offsetHeight - 10 : 18);
  tip.style.transform = `translate(${x}px, ${y}px)`;
}
