/** The neighbour graph: which devices share secrets, and how many shares recover a secret. */

// The chances, as powers of a half, that an attempt within the tolerances exposes a client, and that it fails.
const [SECRECY_BITS, SUCCESS_BITS] = [40n, 30n];
const SMALL = 64; // a cohort of up to this many has little to gain from a sparse graph

/** A Harary graph: devices sit on a ring in random order, each joined to the `degree` nearest. */
export interface NeighbourGraph {
  readonly size: number;
  readonly degree: number;
  readonly threshold: number;
  /** The fewest survivors whose sum may be unmasked. */
  readonly least: number;
}

export function areNeighbours({ size, degree }: NeighbourGraph, seat: number, other: number): boolean {
  const distance = Math.abs(seat - other);
  return (
    Math.max(seat, other) < size && distance > 0 && Math.min(distance, size - distance) <= (degree + 1) / 2
  );
}

/**
 * The sparsest graph found that meets the secrecy and success bounds, or else the complete one.
 *
 * No sparse graph with more than `most` neighbours is tried.
 */
export function design(
  size: number,
  maxDropout: number,
  maxColluding: number,
  most = Infinity,
): NeighbourGraph {
  const colluding = Math.floor(size * maxColluding + 1e-9);
  const least = Math.max(size - Math.floor(size * maxDropout + 1e-9), Math.min(size, colluding + 2));
  const last = size > SMALL ? Math.min(size - 2, most) : 0;
  for (let degree = 2; degree <= last; degree += degree < 128 ? 2 : (degree >> 3) * 2) {
    const threshold = thresholdFor(size, degree, size - least, colluding);
    if (threshold) return { size, degree, threshold, least };
  }
  return { size, degree: size - 1, threshold: least, least };
}

/**
 * The highest share threshold that drop-outs allow, or 0 if that is too low against colluders.
 *
 * The tail probabilities are exact, as whole counts, and are summed over the devices.
 */
function thresholdFor(size: number, degree: number, dropped: number, colluding: number): number {
  const [reach, devices] = [degree / 2, BigInt(size)];
  // Only a run of `reach` seats that all drop out or collude can cut the ring. It gets half of the chance.
  if ((devices * choose(dropped + colluding, reach)) << (SECRECY_BITS + 1n) > choose(size, reach)) return 0;

  /** The ways for a device to have each number of marked neighbours. */
  function ways(marked: number): bigint[] {
    const unmarked = binomials(size - 1 - marked, degree);
    return binomials(marked, degree).map((count, n) => count * (unmarked[degree - n] ?? 0n));
  }

  const draws = choose(size - 1, degree);
  let [threshold, atMost] = [0, 0n];
  for (const count of ways(size - 1 - dropped)) {
    atMost += count;
    if ((devices * atMost) << SUCCESS_BITS <= draws) threshold++;
  }
  const exposing = ways(colluding).reduce((sum, count, n) => (n < threshold ? sum : sum + count), 0n);
  return (devices * exposing) << (SECRECY_BITS + 1n) <= draws ? threshold : 0;
}

/** The ways to choose 0, 1, and so on up to `most`, of n. */
function binomials(n: number, most: number): bigint[] {
  const row = [1n];
  for (let k = 1, count = 1n; k <= most; k++) {
    count = (count * BigInt(n - k + 1)) / BigInt(k);
    row.push(count);
  }
  return row;
}

function choose(n: number, k: number): bigint {
  return binomials(n, k)[k] ?? 0n;
}
