/** Cuts a table that is a time series into windows. */

import { InputError } from "../../core/errors.ts";
import { counted, normalise, quoted } from "../names.ts";
import { isNumber } from "../numerals.ts";
import { item, range } from "../sequences.ts";
import type { Window } from "../settings/schema.ts";
import type { Table } from "./table.ts";

/** The rows of one example's inputs, and of its targets. */
export interface Span {
  readonly inputs: readonly number[];
  readonly targets: readonly number[];
}

const MAX_ROWS = 2 ** 24; // in all the windows together
const ISO_TIME =
  /^(\d{4}-\d\d)(?:(-\d\d)(?:[T ]([01]\d|2[0-3])(?:(:\d\d)(?:(:\d\d)(?:\.(\d*))?)?)?(?:Z|([-+]\d\d)(?::?(\d\d))?)?)?)?$/;

/** The windows of all the series, in the order of time. */
export function cut(table: Table, window: Window, withTargets: boolean): Span[] {
  const { length, horizon = 1, steps = 1, stride = 1 } = window;
  const firstTarget = length - 1 + horizon;
  const span = withTargets ? firstTarget + steps : length;
  if (Math.floor(table.length / stride) * span > MAX_ROWS) {
    throw new InputError(
      `${table.source}: its windows would hold over the limit of ${counted(MAX_ROWS)} rows`,
    );
  }
  const column = window.time ? table.position(window.time) : undefined;
  const times = column === undefined ? undefined : timesOf(table, column);
  const windows: (Span & { moment: number })[] = [];
  for (const rows of seriesOf(table, window.series)) {
    if (times && column !== undefined) {
      rows.sort((one, other) => item(times, one) - item(times, other));
      // A few repeats come from clocks that are set back. Many mean that series are mixed.
      const repeats = rows.filter((row, at) => at && times[row] === times[item(rows, at - 1)]);
      if (10 * repeats.length > rows.length) {
        throw table.error(item(repeats, 0), column, "many times come twice, as if several series were mixed");
      }
    }
    for (let start = 0; start + span <= rows.length; start += stride) {
      windows.push({
        inputs: rows.slice(start, start + length),
        targets: withTargets ? rows.slice(start + firstTarget, start + span) : [],
        moment: times ? item(times, item(rows, start + span - 1)) : start / rows.length,
      });
    }
  }
  if (!windows.length)
    throw new InputError(`${table.source}: no series has the ${span} rows that one example takes`);
  return windows.sort((one, other) => one.moment - other.moment);
}

/** The rows of each series, in the order of their names. */
function seriesOf(table: Table, name: string | undefined): number[][] {
  if (!name || !table.matches(name).length) return [range(table.length)];
  const series = new Map<string, number[]>();
  for (const [row, owner] of table.text(table.position(name)).map(normalise).entries()) {
    if (!series.has(owner)) series.set(owner, []);
    series.get(owner)?.push(row);
  }
  return [...series].sort(([one], [other]) => (one < other ? -1 : 1)).map(([, rows]) => rows);
}

function timesOf(table: Table, column: number): Float64Array {
  if (isNumber(table.cell(0, column))) return table.numbers(column);
  return Float64Array.from(table.text(column), (cell, row) => {
    const time = microseconds(cell);
    if (!Number.isNaN(time)) return time;
    throw table.error(row, column, `${quoted(cell)} is not a time; write it as 2024-03-01 14:30`);
  });
}

/** An ISO time since 1970, or NaN. `Date.parse` alone would use the local time zone, and allow 30 February. */
function microseconds(cell: string): number {
  const [, month, day = "-01", hour = "00", minute = ":00", second = ":00", fraction = "", ...zone] =
    ISO_TIME.exec(cell) ?? [];
  if (!month || new Date(month + day).getUTCDate() !== Number(day.slice(1))) return Number.NaN;
  const whole = Date.parse(`${month}${day}T${hour}${minute}${second}${zone[0] ?? "+00"}:${zone[1] ?? "00"}`);
  return whole * 1000 + Number(fraction.slice(0, 6).padEnd(6, "0"));
}
