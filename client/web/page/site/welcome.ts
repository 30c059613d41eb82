/** The first step: who this device is, by an invitation or by a name. */

import { type Checked, Declined, InputError } from "../../src/index.ts";
import { byId, say } from "../dom.ts";
import { explained, type Message, tell } from "../messages.ts";
import { check } from "./check.ts";
import { recall, remember, takeInvitation } from "./memory.ts";

const ASK = "Ask whoever runs the server for a new invitation.";

/** Resolves once the server has let this device in. */
export function welcome(needsInvitation: boolean): Promise<Checked> {
  takeInvitation();
  addEventListener("hashchange", () => location.reload()); // a link that is opened in this very tab
  const [form, name] = [byId("welcome"), byId("name", HTMLInputElement)];
  const [invitation, known] = [needsInvitation ? recall("invitation") : undefined, recall("id")];
  const refusal: Message = invitation
    ? {
        title: "The invitation cannot be used",
        advice: known ? `Reload the page to go on as ${known}.` : ASK,
      }
    : needsInvitation
      ? { title: "The server no longer accepts this device", advice: ASK }
      : { title: "The server does not accept this device" };
  name.value = known ?? "";
  name.required = !needsInvitation;
  byId("naming").hidden = needsInvitation;
  byId("invited").hidden = !invitation;
  say("enter", invitation ? "Accept the invitation" : needsInvitation ? "Try again" : "Continue");

  byId("rename").addEventListener("click", () => {
    remember("id", undefined);
    location.reload();
  });

  return new Promise((resolve) => {
    const enter = async (): Promise<void> => {
      form.hidden = true;
      tell("welcome-alert");
      say("welcome-status", "Asking the server about its run…");
      try {
        const checked = await check(needsInvitation ? { invitation } : { id: name.value.trim() });
        remember("invitation", undefined);
        remember("id", checked.id);
        byId("rename").hidden = needsInvitation;
        resolve(checked);
      } catch (error) {
        // A refused invitation must not stand in the way of a key that this browser already has.
        const isRefused = error instanceof InputError && !(error instanceof Declined);
        if (isRefused && known) remember("invitation", undefined);
        tell("welcome-alert", await explained(error, refusal));
        form.hidden = isRefused && needsInvitation; // asking again would get the same answer
        (needsInvitation ? byId("enter") : name).focus();
      } finally {
        say("welcome-status", "");
      }
    };
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      void enter();
    });
    // Only a person's action redeems an invitation, since mail scanners open links.
    if (known && !invitation) void enter();
    else if (invitation || !needsInvitation) form.hidden = false;
    else {
      const advice = "Open the link in your invitation. If you have none, ask whoever runs the server.";
      tell("welcome-alert", { title: "This server needs an invitation", advice, tone: "note" });
    }
  });
}
