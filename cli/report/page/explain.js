// The page of `dovetail explain`: where a recorded step's time goes, and what would help.

const orUnknown = (value, format) => (value === null ? el("span.faint", "unknown") : format(value));
const timeColumn = (heading, key, kind = "number") =>
  [heading, kind, row => orUnknown(row[key], formatUs)];
const formatChange = us => `${us < 0 ? "−" : us > 0 ? "+" : ""}${formatUs(Math.abs(us))}`;
const changeColumn = (heading, key, kind = "number") =>
  [heading, kind, row => formatChange(row[key])];
const formatGain = share => `${(100 * share).toFixed(1).replace("-", "−")}%`;
const partsOf = (data, times) => data.part_names.map(({ key, tone }) => [times[key], TONES[tone]]);
const partLegend = data => legend(data.part_names.map(({ label, tone }) => [TONES[tone], label]));

function runOverview(data) {
  const runs = data.against ? [["Before", data], ["After", data.against]] : [["Mean step", data]];
  const longest = Math.max(...runs.map(([, run]) => run.step_us));
  return [
    definitions("dl.figures", [
      ["Step", formatUs(data.step_us)],
      ["Compute", formatShare(data.parts.compute_us, data.step_us)],
      ["Ranks", data.world_size > data.ranks ? `${data.ranks} of ${data.world_size}` : data.ranks],
      ["Unexplained", formatShare(data.replay.unexplained_us, data.step_us)],
    ]),
    runs.map(([name, run]) => [
      el("div.stack-label", el("span", name), el("span", formatUs(run.step_us))),
      stack(partsOf(data, run.parts), longest)]),
    partLegend(data),
  ];
}

function changesSection({ data }) {
  if (!data.against) return null;
  const columns = [timeColumn("Before", "before_us"), timeColumn("After", "after_us"),
    changeColumn("Change", "change_us")];
  return [
    el("p", "Times are for a mean step. The other sections are about the run before the change."),
    el("div.columns",
      table([["Part", "", row => row.part], ...columns], data.changes),
      table([["Operator or collective", "", row => el("code", row.operator)], ...columns],
        data.operator_changes)),
  ];
}

function gainsSection({ data }) {
  if (data.replay.refusal) return el("p", `Nothing can be predicted: ${data.replay.refusal}.`);
  const unless = content => row => (row.withheld ? "" : content(row));
  return [
    el("p", "All ranks were replayed together with each change. 2x is twice as fast, and 0 takes ",
      "no time. The ranges allow for the waits that a trace does not show."),
    table([
      ["Change", "", row => [el("code", row.change),
        row.withheld && el("div.faint", `Withheld: ${row.withheld}.`)]],
      ["Step", "number", unless(row => formatUs(row.step_us))],
      ["Gain", "number", unless(row => formatGain(row.gain))],
      ["Range", "number",
        unless(row => `${formatGain(row.least_gain)} to ${formatGain(row.most_gain)}`)],
      ["", "meter", unless(row => {
        const least = Math.max(0, row.least_gain);
        return stack([[least, "collective"], [row.most_gain - least, "idle"]], 1);
      })],
    ], data.what_if),
  ];
}

function stepsSection({ data }) {
  const longest = data.steps.reduce((most, row) => Math.max(most, row.step_us), 0);
  const headings = ["Compute", "Transfer", "Waiting", "Copies", "Loader", "Sync", "Host",
    "Unknown"];
  return [
    table([
      ["Rank, step", "", row => `${row.rank}, ${row.step ?? "all"}`],
      timeColumn("Total", "step_us"),
      ...data.part_names.map(({ key }, part) => timeColumn(headings[part], key, "number.extra")),
      timeColumn("Replayed", "replayed_us"),
      ["", "meter", row => stack(partsOf(data, row), longest)],
    ], data.steps, 16),
    partLegend(data),
  ];
}

function collectivesSection({ data }) {
  return data.collectives.length > 0 && [
    el("p", "Times are for one rank's step. The bandwidth is nccl-tests' bus bandwidth, without ",
      "the waits that are known."),
    table([
      ["Collective", "", row => el("code", row.collective)],
      ["Group", "", row => orUnknown(row.group, String)],
      ["Ranks", "number.extra", row => orUnknown(row.ranks, formatCount)],
      ["Calls", "number.extra", row => formatCount(row.calls)],
      timeColumn("Exposed", "exposed_us"),
      timeColumn("In all", "time_us", "number.extra"),
      timeColumn("Waiting", "waiting_us"),
      ["Mean size", "number.extra", row => orUnknown(row.bytes, formatBytes)],
      ["Bandwidth", "number", row => orUnknown(row.bus_gb_per_s, rate => `${rate} GB/s`)],
    ], data.collectives, 12),
  ];
}

function lateSection({ data }) {
  return data.late_ranks.length > 0 && [
    el("p", "How long the others wait for each in a step, and how it differs from a typical rank."),
    table([
      ["Rank", "", row => `${row.rank}: ${row.cause}`],
      timeColumn("Awaited", "awaited_us"),
      changeColumn("Start", "later_start_us"),
      changeColumn("Same kernels", "slower_us"),
      changeColumn("Other kernels", "more_work_us"),
      changeColumn("Loader", "loader_us", "number.extra"),
      changeColumn("Host", "host_us", "number.extra"),
    ], data.late_ranks),
  ];
}

function slowSection({ data }) {
  return data.slow_kernels.length > 0 && [
    el("p", "The calls that are furthest from dovetail's model, by the time lost in a step."),
    table([
      ["Operator and kernel", "prose", row => [el("code", row.operator),
        el("div.faint", el("code", shortened(row.kernel, 800)))]],
      ["Calls", "number.extra", row => formatCount(row.calls)],
      timeColumn("Each takes", "time_us"),
      timeColumn("Modelled", "modelled_us"),
      timeColumn("Lost", "lost_us"),
    ], data.slow_kernels),
  ];
}

// Every drawn rank as one row of causes, and below them the streams of the chosen one.
class RecordedTimeline {
  constructor(data) {
    this.data = data;
    this.names = data.names.map(name => name.split("\n"));
    this.chart = new Chart("Timelines", selection => this.showDetails(selection));
    this.details = withAttributes(el("div"), { id: "details", "aria-live": "polite" });
    this.input = withAttributes(el("input"), {
      type: "search", id: "search", placeholder: "Find a kernel or operator  ( / )",
      "aria-label": "Find a kernel or operator",
    });
    this.input.oninput = () => this.search();
    this.causes = data.drawings.map(({ rank, parts }) => this.row(`rank ${rank}`, parts, 16,
      item => [data.part_names[item].label]));
    this.body = [
      el("div.tools", this.input, this.chart.zoomButtons()), this.chart.canvas, partLegend(data),
      this.details,
      el("p.note", "Drag to pan. Scroll to zoom, once the chart is clicked or with Ctrl held. ",
        `Keys: ${CHART_KEYS}.`, data.drawings.length < data.ranks &&
        " The other ranks were left out, to keep the page small."),
    ];
  }

  // A name recurs in every step, so no row shares its `items` with another.
  row(label, columns, height, linesOf) {
    const track = new Track(columns);
    return {
      label, track, height, items: track,
      caption: (item, room) => (height < 20 ? "" : shortened(shortOp(linesOf(item)[0]), room)),
      describe: k => [...linesOf(track.item[k]), spanOf(track, k)],
    };
  }

  showRank(index) {
    const { rank, steps, streams } = this.data.drawings[index];
    const ownSteps = this.data.steps.filter(row => row.rank === rank);
    const streamRows = streams.map(columns => this.row("", columns, 24, item => this.names[item]))
      .filter(row => row.track.count).sort((a, b) => b.track.count - a.track.count)
      .map((row, k) => Object.assign(row, { label: `stream ${k + 1}`, isSearched: true }));
    const rows = [
      { heading: "Where the time goes", aside: "measured, on one clock", height: 28 },
      ...this.causes.map(row => Object.assign(row, { isSearched: false })),
      { heading: `Rank ${rank}`, aside: "measured, the busiest stream first", height: 28 },
      Object.assign(this.row("steps", steps, 20, item => [`step ${ownSteps[item].step ?? ""}`]),
        { isSearched: false }),
      ...streamRows,
    ];
    this.chart.show(rows, Math.max(...this.causes.map(row => row.track.end.at(-1) ?? 0)));
    this.showDetails(null);
    this.search();
  }

  search() {
    const wanted = this.input.value.trim().toLowerCase();
    this.chart.matches = !wanted ? null
      : Uint8Array.from(this.data.names, name => name.toLowerCase().includes(wanted));
    this.chart.redraw();
  }

  showDetails(selection) {
    const [title, ...rest] = selection?.row.describe(selection.k) ?? [];
    this.details.replaceChildren(!selection ? el("span.faint", "Select a slice to see its details.")
      : el("div", el("b", el("code", title)), rest.map(line => el("div", line))));
  }
}

// Each is [id, name in the bar, heading, content].
const SECTIONS = [
  ["changes", "Changes", "What changed", changesSection],
  ["what-if", "What if", "What would help", gainsSection],
  ["timeline", "Timeline", "Timeline", page => page.timeline.body],
  ["steps", "Steps", "Where each step goes", stepsSection],
  ["collectives", "Collectives", "Collectives", collectivesSection],
  ["late", "Late ranks", "Late ranks", lateSection],
  ["slow", "Slow kernels", "Slow kernels", slowSection],
  ["notes", "Notes", "Notes", ({ data }) => data.notes.length && data.notes.map(n => el("p", n))],
];

class Page {
  constructor(data) {
    this.data = data;
    this.timeline = new RecordedTimeline(data);
    const choice = document.getElementById("rank-class");
    choice.append(...data.drawings.map(({ rank }) => el("option", `rank ${rank}`)));
    choice.onchange = () => this.timeline.showRank(choice.selectedIndex);
    choice.parentElement.hidden = data.drawings.length === 1;
    document.getElementById("overview").append(el("div", runOverview(data)));
    for (const [id, name, heading, contentOf] of SECTIONS)
      addSection(id, name, el("h2", heading), contentOf(this));
    this.timeline.showRank(0);
    document.querySelector("nav").hidden = false;
    document.querySelector("footer").append(`Made by dovetail ${data.dovetail}. Times are measured, `,
      "but for the replay, its what-ifs and the model's times.");
  }
}
