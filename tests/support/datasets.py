"""A dataset that augments its own items."""

import numpy as np

from tests.support import federation


class Jittered:
    """Adds noise from its own generator, or from `draw`, and keeps a record of what it gave."""

    def __init__(self, client, draw=None, given=None):
        self.x, self.y = federation.examples(9, client)
        self.random, self.draw = np.random.default_rng(client), draw
        self.given = [] if given is None else given

    def __len__(self):
        return len(self.y)

    def __getitem__(self, at):
        x = self.x[at] + np.float32(self.draw() if self.draw else self.random.random())
        self.given.append((at, x))
        return x, self.y[at]
