/** The page that `fedort server --web` serves: for a site with a file, or for a visitor to the demo. */

import { fetched } from "./connect.ts";
import { showDemo } from "./demo/demo.ts";
import { explained, tell } from "./messages.ts";
import { showSite } from "./site/site.ts";

try {
  const { demo, needs_invitation } = await fetched<{ demo: boolean; needs_invitation: boolean }>("web.json");
  if (demo) showDemo(await fetched("demo.json"));
  else showSite(needs_invitation);
} catch (error) {
  tell("page-alert", await explained(error, { title: "The page cannot start" }));
}
