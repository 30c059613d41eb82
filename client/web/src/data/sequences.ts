/** Small helpers for lists. */

/** The numbers from 0 up to `length`. */
export function range(length: number): number[] {
  return Array.from({ length }, (_, at) => at);
}

/** The item at an index that is known to exist. */
export function item<T>(items: ArrayLike<T>, at: number): T {
  return items[at] as T;
}

export function countWhere<T>(items: Iterable<T>, test: (item: T) => boolean): number {
  let count = 0;
  for (const each of items) if (test(each)) count++;
  return count;
}

/** The greatest of any number of counts, which `Math.max(...counts)` would put on the stack. */
export function greatest(counts: readonly number[]): number {
  return counts.reduce((most, count) => Math.max(most, count), 0);
}
