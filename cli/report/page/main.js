// Puts the page together, and keeps its sections on one rank class: the ranks that share a
// timeline. The data calls the rank classes "lanes", as `report --json` does.

function timelineSection({ timeline }) {
  return [timeline.body, !timeline.nodes &&
    el("p", "The timelines of these ranks were left out, to keep the page small.")];
}

// Each is [id, name in the bar, heading, content, whether it follows the chosen rank class].
const SECTIONS = [
  ["pipeline", "Pipeline", "Pipeline", pipelineSection, false],
  ["ranks", "Ranks", "Ranks", ranksSection, false],
  ["timeline", "Timeline", "Timeline", timelineSection, true],
  ["measured", "Measured", "Measured against predicted", measuredSection, false],
  ["exposed", "Exposed", "Exposed collectives", exposedSection, true],
  ["what-if", "What if", "What other hardware would gain", whatIfSection, false],
  ["memory", "Memory", "Memory", memorySection, true],
  ["critical", "Critical path", "Critical path", criticalSection, false],
  ["costs", "Costs", "Where the costs come from", costsSection, false],
];

class Page {
  constructor(data) {
    this.data = data;
    this.timeline = new Timeline(data);
    this.memory = new Chart("Memory over time");
    this.whenShown = [];
    this.itemsByName = [];
    this.choice = document.getElementById("rank-class");
    this.choice.append(...data.lanes.map(rankClass => el("option", ranksName(rankClass))));
    this.choice.onchange = () => this.showClass(this.choice.selectedIndex);
    this.choice.parentElement.hidden = data.lanes.length === 1;
    document.getElementById("overview").append(el("div", overview(data)));
    this.takeClass(data.main_lane);
    for (const [id, name, heading, contentOf, followsChoice] of SECTIONS)
      addSection(id, name, this.heading(heading, followsChoice), contentOf(this));
    this.drawCharts();
    document.querySelector("nav").hidden = false;
    document.querySelector("footer").append(`Made by dovetail ${data.dovetail}. Times are simulated `,
      "unless marked as measured. The model leaves out kernel fusion and fragmentation of memory.");
  }

  heading(text, followsChoice) {
    return el("h2", text,
      followsChoice && this.data.lanes.length > 1 && [" ", el("small", ranksName(this.rankClass))]);
  }

  // A chart needs its place on the page to know its width.
  drawCharts() {
    for (const show of this.whenShown.splice(0)) show();
  }

  takeClass(index) {
    this.classIndex = this.choice.selectedIndex = index;
    this.rankClass = this.data.lanes[index];
    this.timeline.showClass(index);
  }

  showClass(index) {
    if (index === this.classIndex) return;
    this.takeClass(index);
    for (const [id, , heading, contentOf, followsChoice] of SECTIONS) {
      if (!followsChoice) continue;
      const fresh = el("section", this.heading(heading, true), contentOf(this));
      document.getElementById(id).replaceChildren(...fresh.childNodes);
    }
    this.drawCharts();
  }

  // A name that leads to its node in the timeline, if it is drawn there.
  nodeLink(name, rankClass = this.classIndex) {
    this.itemsByName[rankClass] ??= new Map(this.data.drawings[rankClass]?.name.map((each, item) =>
      [each, item]));
    const item = this.itemsByName[rankClass].get(name);
    return item === undefined ? el("code", name) : button("button.link.name", name, () => {
      this.showClass(rankClass);
      this.timeline.showItem(item);
      document.getElementById("timeline").scrollIntoView();
      this.timeline.chart.canvas.focus({ preventScroll: true });
    });
  }

  showAction({ row, k }) {
    this.showClass(row.rankClass);
    this.timeline.chart.zoomTo(row.track.start[k], row.track.end[k], 0.1);
  }
}
