// The embedded data, and its columns as arrays that can be searched by time.

// In the order of page_tone, in cli/report/page.h. Each is a colour of page.css.
const TONES = ["matmul", "attention", "compute", "collective", "stall", "peers",
  "forward", "backward", "weights", "once", "idle", "ink"];

async function readData() {
  const text = atob(document.getElementById("data").textContent);
  const bytes = new Uint8Array(text.length);
  for (let k = 0; k < text.length; k++) bytes[k] = text.charCodeAt(k);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Response(stream).json();
}

// The first index whose value is above `wanted`.
function firstAbove(values, wanted) {
  let low = 0;
  for (let high = values.length; low < high;) {
    const middle = (low + high) >> 1;
    if (values[middle] > wanted) high = middle;
    else low = middle + 1;
  }
  return low;
}

// Slices in the order of time, in nanoseconds.
class Track {
  constructor({ gap, length, item_step: itemStep, tone }) {
    this.count = gap.length;
    this.start = new Float64Array(this.count);
    this.end = new Float64Array(this.count);
    this.item = new Int32Array(this.count);
    this.tone = Uint8Array.from(tone);
    for (let k = 0, time = 0, item = 0; k < this.count; k++) {
      this.start[k] = time += gap[k];
      this.end[k] = time += length[k];
      this.item[k] = item += itemStep[k];
    }
  }

  // The slice at `time`, or the nearest within `slack`; else -1.
  near(time, slack) {
    const next = firstAbove(this.end, time);
    const ahead = next < this.count ? this.start[next] - time : Infinity;
    const behind = next > 0 ? time - this.end[next - 1] : Infinity;
    if (this.count === 0 || Math.min(ahead, behind) > slack) return -1;
    return ahead <= behind ? next : next - 1;
  }
}

// Live bytes, which hold from each time until the next, and the last until `end`.
class Curve {
  constructor(changes, end) {
    this.count = changes.length / 2;
    this.end = end;
    this.time = new Float64Array(this.count);
    this.bytes = new Float64Array(this.count);
    for (let k = 0, time = 0, bytes = 0; k < this.count; k++) {
      this.time[k] = time += changes[2 * k];
      this.bytes[k] = bytes += changes[2 * k + 1];
    }
  }

  at(time) {
    return time > this.end ? undefined : this.bytes[firstAbove(this.time, time) - 1];
  }
}
