// How counts have changed while a page has watched them. The broker's own rates are not shown: a first request may
// lack them, and after a long pause they are the average over it.

/** A change is over about this long, once a subject has been watched for so long. */
const WINDOW_S = 5;
/** A shorter time gives noise. */
const MIN_S = 0.5;
/** Nothing is said to stand still until it has been watched for this long. */
export const STILL_S = 2.5;

export class Rates {
  /** The samples of each subject, from this refresh and from the one before. */
  #current = new Map();
  #previous = new Map();

  /** Begins a refresh. A subject that the last one did not show starts afresh. */
  advance() {
    [this.#previous, this.#current] = [this.#current, new Map()];
  }

  forget() {
    this.#current.clear();
    this.#previous.clear();
  }

  /**
   * Notes the numbers in `counts`, which only grow, for the subject that `key` names.
   *
   * Returns the `changes` in the last `seconds`, and the `rates`, each by name. A rate is null until it is known.
   */
  observe(key, counts) {
    const [id, time] = [JSON.stringify(key), performance.now() / 1000];
    const names = Object.keys(counts).filter((name) => typeof counts[name] === "number");
    const earlier = this.#previous.get(id) ?? [];
    // The sum falls when the broker restarts, or the subject is made anew. One count can dip, if it is a difference of two.
    const sum = names.reduce((sum, name) => sum + counts[name], 0);
    const all = [...(sum < earlier.at(-1)?.sum ? [] : earlier), { time, counts, sum }];
    const samples = all.slice(Math.max(0, all.findLastIndex((sample) => time - sample.time >= WINDOW_S)));
    this.#current.set(id, samples);

    const seconds = time - samples[0].time;
    const byName = (value) => Object.fromEntries(names.map((name) => [name, value(name)]));
    const changes = byName((name) => Math.max(0, counts[name] - samples[0].counts[name]));
    return { seconds, changes, rates: byName((name) => (counts[name] === 0 ? 0 : seconds < MIN_S ? null : changes[name] / seconds)) };
  }
}
