/** What the parts of a device share during one call of `check` or `run`. */

import type { Source } from "../data/index.ts";
import type { Store } from "../store/store.ts";
import type { Connection } from "../wire/connection.ts";
import type { Job } from "../wire/job.ts";
import type { Activity, Model } from "./api.ts";
import type { Control } from "./control.ts";
import type { Models } from "./models.ts";
import type { Settings } from "./settings.ts";

/** The program's functions, which in a browser are called on the page. */
export interface Hooks {
  data(): Promise<Source | null>;
  approve(job: Job): Promise<boolean>;
  onModel(model: Model): Promise<void>;
  onProgress(activity: Activity): Promise<void>;
}

export interface Context {
  readonly settings: Settings;
  readonly hooks: Hooks;
  readonly store: Store;
  readonly models: Models;
  readonly connection: Connection;
  readonly control: Control;
}
