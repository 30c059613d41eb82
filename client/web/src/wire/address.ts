/** A server's web address, which may be an invitation's link. */

import { InputError } from "../core/errors.ts";

/** The address to which the calls' paths are added. */
export function addressOf(server: string | URL): string {
  const url = parsed(server);
  if (url?.protocol !== "http:" && url?.protocol !== "https:") {
    const [shown] = String(server).split("#"); // without any invitation
    throw new InputError(`a server's web address starts with https:// or http://, unlike "${shown}"`);
  }
  return url.origin + url.pathname.replace(/\/(index\.html)?$/, "");
}

export function invitationIn(link: string | URL): string | undefined {
  return new URLSearchParams(parsed(link)?.hash.slice(1)).get("invitation") ?? undefined;
}

function parsed(text: string | URL): URL | undefined {
  try {
    return new URL(text);
  } catch {
    return undefined; // URL.parse is newer than the browsers that are supported
  }
}
