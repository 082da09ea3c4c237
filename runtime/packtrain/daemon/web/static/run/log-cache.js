import { scheduleRender } from "../components/dom.js";

const MAX_CACHED_LINES = 4000;

/** The log lines that match `filter`, fetched from `dataSource` `batchSize` at a time. */
export class LogCache {
  /** The number of matching lines, or null before the first response. */
  lineCount = null;
  #linesByIndex = new Map();
  #isFetching = false;

  constructor(dataSource, filter, batchSize) {
    this.dataSource = dataSource;
    this.filter = filter;
    this.batchSize = batchSize;
  }

  /** Returns this cache if it already has `filter`, and otherwise a new one. */
  withFilter(filter) {
    if (JSON.stringify(filter) === JSON.stringify(this.filter)) return this;
    return new LogCache(this.dataSource, filter, this.batchSize);
  }

  /** Fetches the lines that were appended, or the last batch on the first call. */
  refresh() {
    return this.#fetchBatch(this.lineCount ?? -this.batchSize);
  }

  /** Returns the lines from `start` to `end`. A missing one is undefined, and is then fetched. */
  getLines(start, end) {
    const length = end - start;
    const lines = Array.from({ length }, (_, index) => this.#linesByIndex.get(start + index));
    if (lines.includes(undefined) && !this.#isFetching) {
      this.#isFetching = true;
      const centredOffset = Math.max(Math.ceil((start + end - this.batchSize) / 2), 0);
      this.#fetchBatch(centredOffset)
        .then(scheduleRender, () => {}) // the next refresh reports the error, and retries
        .finally(() => {
          this.#isFetching = false;
        });
    }
    return lines;
  }

  async #fetchBatch(requestedOffset) {
    const query = { ...this.filter, offset: requestedOffset, limit: this.batchSize };
    const { total, offset, lines } = await this.dataSource.getLog(query);
    if (this.#linesByIndex.size > MAX_CACHED_LINES) this.#linesByIndex.clear();
    lines.forEach((line, index) => this.#linesByIndex.set(offset + index, line));
    this.lineCount = Math.max(this.lineCount, total); // responses may arrive out of order
  }
}
