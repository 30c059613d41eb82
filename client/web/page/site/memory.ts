/** What the page remembers between visits. The client stores the device's key, and the file is never stored. */

import { SERVER } from "../connect.ts";

/** An invitation that has not been accepted yet, or the name of a device that has been let in. */
type Key = "invitation" | "id";

export function recall(key: Key): string | undefined {
  return localStorage.getItem(`${SERVER.pathname}${key}`) ?? undefined;
}

export function remember(key: Key, value: string | undefined): void {
  if (value === undefined) localStorage.removeItem(`${SERVER.pathname}${key}`);
  else localStorage.setItem(`${SERVER.pathname}${key}`, value);
}

/** Moves an invitation out of the address bar, where it could be seen, shared or bookmarked. */
export function takeInvitation(): void {
  const invitation = new URLSearchParams(location.hash.slice(1)).get("invitation");
  if (!invitation) return;
  remember("invitation", invitation);
  history.replaceState(null, "", location.pathname + location.search);
}
