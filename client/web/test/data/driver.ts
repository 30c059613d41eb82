/** Reads each case of a JSON list on standard input, and prints the results. tests/web/test_data.py runs it. */

import { readFile } from "node:fs/promises";
import { basename } from "node:path";
import { json } from "node:stream/consumers";
import type { Signature } from "../../src/core/bundle.ts";
import { InputError } from "../../src/core/errors.ts";
import type { Dataset } from "../../src/core/tensors.ts";
import * as data from "../../src/data/index.ts";

const TYPES = { float32: Float32Array, float64: Float64Array, uint8: Uint8Array, int16: Int16Array };

interface Case {
  file?: string;
  rows?: data.Row[];
  arrays?: Record<string, { values: number[]; shape: number[]; dtype: keyof typeof TYPES | "int64" }>;
  signature: Signature;
  schema: string;
  format: string;
  /** The schema once the statistics are known. */
  final?: string;
  bounds?: { lows: number[]; highs: number[]; byExample: boolean };
  query?: boolean;
}

async function sourceOf({ file, rows, arrays = {} }: Case): Promise<data.Source> {
  if (file) return new File([await readFile(file)], basename(file));
  const typed = Object.entries(arrays).map(([name, { values, shape, dtype }]) => {
    const array = dtype === "int64" ? BigInt64Array.from(values, BigInt) : new TYPES[dtype](values);
    return [name, { values: array, shape }];
  });
  return rows ?? Object.fromEntries(typed);
}

function plain(dataset: Dataset): unknown {
  return Object.entries(dataset).map(([name, { values, shape }]) => ({
    name,
    shape,
    type: values.constructor.name,
    values: [...values].map(Number),
  }));
}

async function run(given: Case): Promise<unknown> {
  const { signature, bounds } = given;
  const [schema, format] = [data.decodeSchema(given.schema), data.decodeFormat(given.format)];
  const source = structuredClone(await sourceOf(given));
  if (given.query) return { arrays: plain(await data.readQuery(source, schema, signature, format)) };
  const raw = structuredClone(await data.readData(source, schema, signature, format));
  const moments = data.measure(raw, schema, signature);
  return {
    arrays: plain(data.preprocess(raw, data.decodeSchema(given.final ?? given.schema), signature)),
    moments,
    fractions: data.asSums(moments).map(({ numerator, denominator }) => `${numerator}/${denominator}`),
    bounded: bounds && [...data.boundedSums(raw, schema, signature, bounds)],
  };
}

const results: unknown[] = [];
for (const given of (await json(process.stdin)) as Case[]) {
  try {
    results.push(await run(given));
  } catch (error) {
    if (!(error instanceof InputError)) throw error;
    results.push({ error: error.message });
  }
}
console.log(JSON.stringify(results));
