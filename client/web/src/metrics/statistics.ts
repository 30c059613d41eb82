/** Each statistic that a task may want: its shape, and what one prediction adds to it. */

import type { Prediction } from "../core/bundle.ts";
import { chosen, logOdds, logSoftmax, type Row } from "./predictions.ts";

const MAX_RANK = 100; // the largest k of a top-k accuracy
const MAX_BINS = 2 ** 17; // of all the classes together
const [SCORE_UNIT, SCORE_REACH] = [0.25, 40]; // bins are even near zero, and then widen in proportion
const [LOWEST_OCTAVE, OCTAVES, TIME_BINS, RISK_BINS] = [-6, 24, 288, 256];

/** Adds an amount, by default 1, to one cell of a statistic. */
export type Add = (place: readonly number[], amount?: number) => void;

export interface Statistic {
  readonly shape: readonly number[];
  /** Whether it holds counts, which come before all other numbers. */
  readonly isWhole: boolean;
  count(row: Row, add: Add): void;
}

/** The statistics of a model's predictions, by name. fedort/metrics/statistics.py has the same. */
export function statisticsOf({ kind, count }: Prediction, wantedBins: number): Map<string, Statistic> {
  const isBinary = kind === "classes" && count === 2;
  const ranked = isBinary ? 1 : count;
  const bins = Math.max(16, Math.min(wantedBins, Math.floor(MAX_BINS / ranked)));
  const isTrue = ({ targets }: Row, at: number): number =>
    kind === "labels" ? (targets[at] ?? 0) : Number(targets[0] === at);

  const statistics: Record<string, Statistic> = {
    /** For each class or label, a 2×2 table by whether it is true, and then by whether it was predicted. */
    outcomes: counts([count, 2, 2], (row, add) => {
      const best = chosen(row.scores);
      for (const [at, score] of row.scores.entries()) {
        add([at, isTrue(row, at), Number(kind === "labels" ? score > 0 : at === best)]);
      }
    }),
    confusion: counts([count, count], ({ scores, targets: [label = 0] }, add) =>
      add([label, chosen(scores)]),
    ),
    /** How often the true class came first, second and so on. As for accuracy, a tie goes to the earlier class. */
    ranks: counts([MAX_RANK + 1], ({ scores, targets: [label = 0] }, add) => {
      const own = scores[label] ?? 0;
      const ahead = scores.filter((score, at) => score > own || (score === own && at < label));
      add([Math.min(ahead.length, MAX_RANK)]);
    }),
    /** The log-odds of each class or label, by whether it is true. Of two classes, only the second's. */
    histogram: counts([ranked, 2, bins], (row, add) => {
      const [first = 0, second = 0] = row.scores;
      if (isBinary) return add([0, isTrue(row, 1), binned(second - first, bins)]);
      const odds = kind === "labels" ? row.scores : logOdds(row.scores);
      for (const [at, own] of odds.entries()) add([at, isTrue(row, at), binned(own, bins)]);
    }),
    survival: counts(
      [2, TIME_BINS, RISK_BINS],
      ({ scores: [risk = 0], targets: [time = 0, event = 0] }, add) => {
        const octave = Math.log2(Math.max(time, 1e-300)) - LOWEST_OCTAVE;
        add([
          Number(event > 0.5),
          within((octave / OCTAVES) * TIME_BINS, TIME_BINS),
          binned(risk, RISK_BINS),
        ]);
      },
    ),
    /** The number of predictions, and their summed cross-entropy. */
    surprise: sums([2], ({ scores, targets: [label = 0] }, add) => {
      add([0]);
      add([1], kind === "tokens" ? (scores[0] ?? NaN) : -(logSoftmax(scores)[label] ?? NaN));
    }),
    /** For each value: the number of predictions, and their summed absolute and squared errors. */
    errors: sums([3, count], ({ scores, targets }, add) => {
      for (const [at, score] of scores.entries()) {
        const error = Math.abs(score - (targets[at] ?? NaN));
        for (const power of [0, 1, 2]) add([power, at], error ** power);
      }
    }),
    /** For each value: the sum of the targets, and of their squares. */
    spread: sums([2, count], ({ targets }, add) => {
      for (const [at, target] of targets.entries()) {
        add([0, at], target);
        add([1, at], target * target);
      }
    }),
  };
  return new Map(Object.entries(statistics));
}

function counts(shape: number[], count: Statistic["count"]): Statistic {
  return { shape, count, isWhole: true };
}

function sums(shape: number[], count: Statistic["count"]): Statistic {
  return { shape, count, isWhole: false };
}

function binned(score: number, bins: number): number {
  const place = Math.asinh((score || 0) / SCORE_UNIT) / Math.asinh(SCORE_REACH / SCORE_UNIT); // NaN counts as 0
  return within((place + 1) * (bins / 2), bins);
}

function within(place: number, bins: number): number {
  return Math.trunc(Math.max(0, Math.min(place, bins - 1)));
}
