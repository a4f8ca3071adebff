// The section on a whole step's pipeline.

function describeAction(action) {
  const [, stage, kind, microbatch] = /^(\d+)([A-Z_]+)(\d*)$/.exec(action) ?? [];
  const kinds = { F: "Forward", B: "Backward", I: "Input gradient", W: "Weight gradient" };
  if (!kind) return "Other work";
  if (!microbatch) return `Stage ${stage}: ${kind.toLowerCase().replaceAll("_", " ")}`;
  return `${kinds[kind] ?? kind} of microbatch ${microbatch}, stage ${stage}`;
}

// A rank has a row for each level of its stacked bars, then a thin one for its bubbles.
function pipelineRows(data, block) {
  return data.pipeline.flatMap(({ actions, [block]: levels, [`${block}_bubbles`]: bubbles },
    index) => {
    const [ranks, pipelineRank] = [ranksName(data.lanes[index]), data.lanes[index].pipeline_rank];
    const name = pipelineRank === undefined ? ranks : `rank ${pipelineRank}`;
    const paint =
      (painter, row) => painter.box("panel", painter.left, row.top, painter.width, row.height + 1);
    const bars = levels.map(columns => new Track(columns)).map((track, level) => ({
      label: level ? "" : name, track, items: actions, rankClass: index, paint, gap: 1,
      height: levels.length > 1 || data.lanes.length > 16 ? 14 : 20,
      caption: (item, room) => (room >= actions[item].length * CHARACTER_PIXELS + 6 ? actions[item]
        : room >= 2 * CHARACTER_PIXELS && /\d*$/.exec(actions[item])[0]),
      describe: k => [describeAction(actions[track.item[k]]), ranks, spanOf(track, k)],
    }));
    const track = new Track(bubbles);
    return [...bars, {
      label: "", track, items: track, rankClass: index, paint, height: 4, gap: 8,
      describe: k =>
        ["Bubble", `waiting for ${ranksName(data.lanes[track.item[k]])}`, spanOf(track, k)],
    }];
  });
}

function pipelineSection(page) {
  const { data } = page;
  const { step } = data;
  if (!step) return null;
  const chart = page.pipeline =
    new Chart("Pipeline", selection => selection && page.showAction(selection));
  const parts = [["flops_us", "Model flops at the device's peak", "matmul"],
    ["other_compute_us", "Other compute, and flops below the peak", "compute"],
    ["exposed_collectives_us", "Waiting for a microbatch's collectives", "stall"],
    ["exposed_once_us", "Waiting for the once-a-step collectives", "stall"],
    ["host_us", "Waiting for the host", "stall"],
    ["bubble_us", "Pipeline bubbles", "peers"]].filter(([key]) => step.breakdown?.[key] >= 0);
  const comparison = listOf(step.comparison).filter(row => row.step_us > 0);
  page.whenShown.push(() => chart.show([
    { heading: "Before",
      aside: `${formatUs(data.original_step_us)} · ${beforeName(data)}, simulated`, height: 28 },
    ...pipelineRows(data, "before"),
    { heading: "After", aside: `${formatUs(data.step_us)} · this plan, simulated`, height: 28 },
    ...pipelineRows(data, "after"),
  ], 1000 * Math.max(data.step_us, data.original_step_us)));
  return [
    el("div.tools",
      el("span", `${step.stage_to_rank?.length} stages on ${step.pipeline_ranks} pipeline ranks, `,
        `${step.microbatches} microbatches, ${counted(data.ranks, "GPU")}. `,
        `Schedule: ${step.schedule === "auto" ? "found by search" : step.schedule}.`),
      chart.zoomButtons()),
    chart.canvas,
    legend([["forward", "forward"], ["backward", "backward, or its input gradient"],
      ["weights", "weight gradient"], ["once", "once a step"], ["peers", "bubble"]]),
    el("p.note", "2F5 is stage 2’s forward of microbatch 5, and a bare number is the microbatch. ",
      "A bar runs from an action’s first work to its last, and stacked bars run interleaved. ",
      "Selecting one moves the timeline below to it."),
    el("div.columns",
      parts.length > 0 && block("Where the step goes, as a mean over the ranks", table([
        ["Part", "", ([, text]) => text],
        ...timeColumns("Time", ([key]) => step.breakdown[key], data.step_us,
          ([, , colour]) => colour),
      ], parts)),
      comparison.length > 0 && block("The baselines and the plan, as simulated when planning", table([
        ["Plan", "", row =>
          [`${row.label}`, row.fits === false && el("span.bad", " (over the memory cap)")]],
        ["Step", "number", row => `${row.estimated ? "about " : ""}${formatUs(row.step_us)}`],
        ["", "meter",
          row => stack([[row.step_us, "matmul"]], largest(comparison, each => each.step_us))],
      ], comparison))),
  ];
}
