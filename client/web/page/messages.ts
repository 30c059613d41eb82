/** Tells a person what has happened, and what they can do about it. */

import { Declined, InputError } from "../src/index.ts";
import { fetched } from "./connect.ts";
import { byId, listItems, make } from "./dom.ts";

export interface Message {
  readonly title: string;
  /** A line for each problem, as the client or the server put it. */
  readonly details?: readonly string[];
  readonly advice?: string;
  readonly tone?: "bad" | "note" | "good";
}

export function messageBox({ title, details = [], advice, tone = "bad" }: Message): HTMLElement {
  const box = make("div", { class: `message ${tone}` }, make("strong", {}, title));
  if (details.length > 1) box.append(make("ul", {}, ...listItems(details)));
  else if (details[0]) box.append(make("p", {}, details[0]));
  if (advice) box.append(make("p", {}, advice));
  return box;
}

/** Puts a message in a live region, or clears it. */
export function tell(region: string, message?: Message): void {
  byId(region).replaceChildren(...(message ? [messageBox(message)] : []));
}

/** An error as a message. `fault` is what to say if the cause is something that the person gave. */
export async function explained(error: unknown, fault: Message): Promise<Message> {
  const text = error instanceof Error ? error.message : String(error);
  const details = text.replace(/^the server at \S+ refused:/, "The server says:").split("\n");
  if (error instanceof Declined) {
    const advice = "fedort for Python can do more than a browser. Whoever runs the server can help.";
    return { title: "This page cannot do that", details, advice };
  }
  if (error instanceof InputError) return { ...fault, details };
  try {
    await fetched("web.json");
    return { title: "Something went wrong", details, advice: "Try again, or tell whoever runs the server." };
  } catch {
    const advice = "Check your connection and try again. If the run is over, the server may have stopped.";
    return { title: "The server does not answer", advice };
  }
}
