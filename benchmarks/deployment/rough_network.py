"""Train through a proxy that cuts every connection before a transfer can finish, and hangs some for good.

Usage: python benchmarks/deployment/rough_network.py
"""

import sys

from harness import trial
from proxy import Proxy

ROUNDS, SIZES = 3, {"north": 40, "south": 30}

if __name__ == "__main__":
    with trial() as t, Proxy(t.address, lifetime=4e6, delay=0.002, stall=3600, stall_every=15) as proxy:
        t.lay_out(10_000, SIZES)
        t.finish(t.server(f"rounds={ROUNDS}"), *[t.client(name, proxy.address) for name in SIZES])
        size = (t.folder / "bundle" / "tensors.safetensors").stat().st_size
        overhead = proxy.counts["bytes"] / (2 * ROUNDS * len(SIZES) * size)
        print(f"{size / 1e6:.1f} MB each way; {proxy.counts['cuts']} cuts, {proxy.counts['stalls']} hangs")
        gap = t.gap_to_simulation({})
        print(f"{overhead:.2f} times the bytes of a clean run; the largest difference in a weight is {gap:g}")
        sys.exit(gap > 1e-6)
