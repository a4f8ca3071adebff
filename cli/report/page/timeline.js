// One rank class's timelines, with search and details.

// PyTorch numbers its groups, and a bare number would say nothing.
const streamLabel = name => (/^\d+$/.test(name) ? `group ${name}` : name);

class Timeline {
  constructor(data) {
    this.data = data;
    this.chart = new Chart("Timelines", selection => this.showDetails(selection));
    this.details = withAttributes(el("div"), { id: "details", "aria-live": "polite" });
    this.count = withAttributes(el("output"), { id: "matches" });
    this.input = withAttributes(el("input"), {
      type: "search", id: "search", placeholder: "Find a node or operator  ( / )",
      "aria-label": "Find a node or operator",
    });
    this.input.oninput = () => this.search();
    this.input.addEventListener("keydown", event => {
      if (event.key === "Enter") this.nextMatch(event.shiftKey ? -1 : 1);
    });
    this.body = el("div",
      el("div.tools", this.input,
        button("button", "‹", () => this.nextMatch(-1), "Previous match"),
        button("button", "›", () => this.nextMatch(1), "Next match"),
        this.count, this.chart.zoomButtons()),
      this.chart.canvas,
      legend([["matmul", "matrix product"], ["attention", "attention"],
        ["compute", "other compute"],
        ["collective", "collective"], ["stall", "compute waits for a collective"],
        ...(data.lanes.length > 1 ? [["peers", "compute waits for another rank"]] : [])]),
      this.details,
      el("p.note", "Drag to pan. Scroll to zoom, once the chart is clicked or with Ctrl held. ",
        `Keys: ${CHART_KEYS}. Nodes that take no time are left out.`));
  }

  row(label, columns, height, more) {
    const nodes = this.nodes;
    const track = new Track(columns);
    return {
      label, track, height, items: nodes,
      caption: (item, room) => shortened(nodes.name[item], room),
      describe: k => [`${more.isStall ? "Waiting for " : ""}${nodes.name[track.item[k]]}`,
        shortOp(nodes.ops[nodes.op[track.item[k]]]), spanOf(track, k)],
      ...more,
    };
  }

  // `block` is the key of a timeline in the rank class's drawing.
  rowsOf(block, heading, aside) {
    const drawn = this.nodes[block];
    const [compute, ...groups] = drawn.streams.map((columns, stream) =>
      this.row(streamLabel(this.nodes.streams[stream]), columns, stream ? 20 : 28,
        { block, isStream: true }));
    const curve = this.curves[block];
    return [
      { heading, aside, height: 28 },
      compute,
      drawn.stalls && this.row("waiting", drawn.stalls, 13, { block, isStall: true }),
      ...groups.filter(row => row.track.count),
      drawn.critical && this.row("critical path", drawn.critical, 13, { block, isCritical: true }),
      curve && memoryRow(this.rankClass,
        [{ curve, name: heading, stroke: "compute", fill: "memory" }], 44),
    ].filter(Boolean);
  }

  measuredRows(block, what) {
    const run = this.data.runs[this.nodes[block]?.run];
    if (!run) return [];
    return this.rowsOf(block, run.replayed_nodes ? "Replayed" : "Measured",
      `${formatUs(run.measured_us)} · ${what}, on rank ${run.rank}`);
  }

  showClass(index) {
    const data = this.data;
    this.rankClass = data.lanes[index];
    this.nodes = data.drawings[index];
    this.body.hidden = !this.nodes;
    if (!this.nodes) return;
    this.curves = {
      before: new Curve(this.nodes.before.memory, 1000 * data.original_step_us),
      after: new Curve(this.nodes.after.memory, 1000 * data.step_us),
    };
    const rows = [
      ...this.rowsOf("before", "Before",
        `${formatUs(data.original_step_us)} · ${beforeName(data)}, simulated`),
      ...this.measuredRows("measured_before", beforeName(data)),
      ...this.rowsOf("after", "After", `${formatUs(data.step_us)} · this plan, simulated`),
      ...this.measuredRows("measured_after", "this plan"),
    ];
    const ends = rows.map(row => row.track?.end.at(-1) ?? 0);
    this.chart.show(rows, Math.max(1000 * data.original_step_us, 1000 * data.step_us, ...ends));
    this.showDetails(null);
    this.search();
  }

  rowWhere(block, kind, item) {
    return this.chart.tracks.find(row => row.block === block && row[kind] &&
      row.track.item.includes(item));
  }

  // Selects a node, in the plan if it takes time there.
  showItem(item) {
    const row = ["after", "measured_after", "measured_before"]
      .map(block => this.rowWhere(block, "isStream", item)).find(Boolean) ??
        this.rowWhere("after", "isStall", item);
    if (!row) return;
    this.chart.select(row, row.track.item.indexOf(item));
    this.chart.zoomToSelection();
  }

  search() {
    const nodes = this.nodes;
    const wanted = this.input.value.trim().toLowerCase();
    const opMatches = nodes.ops.map(op => op.toLowerCase().includes(wanted));
    const matches = wanted && Uint8Array.from(nodes.name, (name, item) =>
      opMatches[nodes.op[item]] || name.toLowerCase().includes(wanted));
    const starts = new Map();
    for (const { track } of matches
      ? this.chart.tracks.filter(row => row.block === "after" && row.isStream) : [])
      track.item.forEach((item, k) => matches[item] && starts.set(item, track.start[k]));
    this.found = [...starts.keys()].sort((a, b) => starts.get(a) - starts.get(b));
    this.foundAt = null;
    const count = this.found.length;
    this.count.value = !wanted ? "" : `${formatCount(count)} ${count === 1 ? "match" : "matches"}`;
    this.chart.matches = matches || null;
    this.chart.redraw();
  }

  nextMatch(change) {
    const count = this.found.length;
    if (!count) return;
    this.foundAt = ((this.foundAt ?? (change > 0 ? -1 : 0)) + change + count) % count;
    this.count.value = `${formatCount(this.foundAt + 1)} of ${formatCount(count)}`;
    this.showItem(this.found[this.foundAt]);
  }

  // The selected wait, or else the longest one for this collective.
  whyExposed({ row, k }, item) {
    const stalls = this.rowWhere("after", "isStall", item);
    if (!stalls) return this.nodes.stream[item] > 0 &&
      el("p", "In this plan, compute does not wait for it.");
    const { track } = stalls;
    const length = at => track.end[at] - track.start[at];
    if (row !== stalls) {
      k = track.item.indexOf(item);
      track.item.forEach((other, at) => other === item && length(at) > length(k) && (k = at));
    }
    const [reason, witness, lackingBytes] = this.nodes.after.reasons[k];
    const named = witness < 0 ? undefined : reason === "peers" ? ranksName(this.data.lanes[witness])
      : button("button.link.name", this.nodes.name[witness], () => {
        this.showItem(witness);
        this.chart.canvas.focus();
      });
    return el("p", el("b.bad", `In this plan, compute waits ${formatNs(length(k))} for it. `),
      explainStall(reason, named, lackingBytes));
  }

  showDetails(selection) {
    if (!selection)
      return this.details.replaceChildren(el("span.faint", "Select a slice to see its details."));
    const nodes = this.nodes;
    const item = selection.row.track.item[selection.k];
    const when = (block, term) => {
      const track = this.rowWhere(block, "isStream", item)?.track;
      return track && [term, spanOf(track, track.item.indexOf(item))];
    };
    this.details.replaceChildren(el("div",
      el("b", el("code", nodes.name[item])), " ", el("code.faint", nodes.ops[nodes.op[item]]),
      definitions("dl", [
        nodes.stream[item] > 0 && ["Group", nodes.streams[nodes.stream[item]]],
        nodes.tensors[nodes.tensor[item]] && ["Result", nodes.tensors[nodes.tensor[item]]],
        ["Cost", `${formatNs(nodes.cost[item])}, ${this.data.origin_names[nodes.origin[item]]}`],
        when("before", "Before"), when("after", "After"), when("measured_after", "In the run"),
        ["On the critical path", this.rowWhere("after", "isCritical", item) ? "yes" : "no"],
      ]),
      this.whyExposed(selection, item)));
  }
}

function beforeName(data) {
  if (data.step) return "these nodes, stages unscheduled";
  return data.baseline_step_us === data.original_step_us ? "input order"
    : "these nodes, unscheduled";
}
