/** Keeps the screen on during some work, since a phone that sleeps suspends its tabs. */

export async function awake<T>(work: Promise<T>): Promise<T> {
  const locks: Promise<WakeLockSentinel | undefined>[] = [];
  // A browser may lack the lock or refuse it, and always drops it when the tab is hidden.
  const request = (): void => {
    if (!document.hidden) locks.push(navigator.wakeLock?.request().catch(() => undefined));
  };
  request();
  document.addEventListener("visibilitychange", request);
  try {
    return await work;
  } finally {
    document.removeEventListener("visibilitychange", request);
    void Promise.all(locks).then((held) => Promise.all(held.map((lock) => lock?.release())));
  }
}
