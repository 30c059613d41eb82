/** Pauses that a signal can cut short. */

/** Wait, or throw the signal's reason as soon as it is aborted. */
export function sleep(seconds: number, signal: AbortSignal): Promise<void> {
  let timer: ReturnType<typeof setTimeout>;
  const elapsed = new Promise<void>((resolve) => {
    timer = setTimeout(resolve, 1000 * seconds);
  });
  return unlessAborted(elapsed, signal).finally(() => clearTimeout(timer));
}

/** The promise's outcome, or the signal's reason if that comes first. */
export function unlessAborted<T>(promise: Promise<T>, signal: AbortSignal): Promise<T> {
  return new Promise((resolve, reject) => {
    const abort = (): void => reject(signal.reason);
    signal.addEventListener("abort", abort);
    promise.then(resolve, reject).finally(() => signal.removeEventListener("abort", abort));
    if (signal.aborted) abort();
  });
}

/** Clamp a time that the server sent, which may be NaN. */
export function bounded(seconds: number, least: number, most: number): number {
  return seconds >= least ? Math.min(seconds, most) : least;
}

/** Seconds on a clock that never goes back. */
export function now(): number {
  return performance.now() / 1000;
}
