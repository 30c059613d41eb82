/** Asks the server for its terms, and tests any data against them, without joining. */

import type { Checked, ClientOptions } from "../../src/index.ts";
import { connect } from "../connect.ts";

const PATIENCE = 5; // seconds, since a person is waiting and can try again

export async function check(options: ClientOptions): Promise<Checked> {
  const client = connect({ ...options, wait: PATIENCE });
  try {
    return await client.check();
  } finally {
    void client.close();
  }
}
