"""Charges a site's ledger for each round of DP-SGD, and declines one that its budgets do not cover."""

import logging
from collections import Counter

from fedort.client.demands import Demands
from fedort.client.sending import Declined
from fedort.privacy import accounting, dp_sgd
from fedort.privacy.accounting import ROUNDING, Gaussian
from fedort.rounds.messages import Task
from fedort.store.site_ledger import Account, SiteLedger

log = logging.getLogger(__name__)


def spent(accounts: list[Account], delta: float) -> float:
    """The ε of these runs together, for any one of the site's examples."""
    return accounting.epsilon((Gaussian(*entry) for run in accounts for entry in run.releases), delta)


class Charge:
    """What one task costs a site with so many examples. Making it raises Declined if that is too much."""

    def __init__(self, ledger: SiteLedger, demands: Demands, run: str, task: Task, examples: int) -> None:
        self._ledger, self._demands, self._terms = ledger, demands, (terms := task.dp_sgd)
        assert terms is not None
        each = dp_sgd.one_round(terms, task.local.batch_size, examples, task.local.step_count(examples))
        cost = Gaussian(task.moments.noise_multiplier) if task.kind == "measure" and task.moments else each
        before = ledger.read(run)
        # A round that is charged and has no stored update was cut short, and released nothing.
        is_paid = (before.last_round, before.last) == (task.round, cost)
        self._account = before if is_paid else _plus(before, cost, task.round)
        if before.last_round < 0 and None in (terms.epsilon, terms.noise_multiplier):
            left = terms.rounds - (task.kind == "train")  # spend nothing on a run that cannot be finished
            whole = _plus(self._account, each._replace(releases=each.releases * left), task.round)
            self._check(whole, f"the run's {terms.rounds} rounds")
        self._check(self._account, "this task")

    def pay(self, client: str) -> None:
        """Write the charge durably. Call this before anything that the noise protects is stored or sent."""
        self._ledger.write(self._account)
        if self._demands.budget:
            total = self._check(self._account, "this task")  # again, since another run may be under way
            log.info("%s: has spent ε = %.4g of its budget of %g", client, total, self._demands.budget)

    def _check(self, account: Account, what: str) -> float:
        """Returns the site's ε with this account, if it has a budget."""
        demands, terms, total = self._demands, self._terms, 0.0
        limits = [("this client's", demands.max_epsilon, demands.max_delta)]
        limits += [("the stated", terms.epsilon, terms.delta)] if terms else []
        for whose, most, delta in limits:
            if most and not (own := spent([account], delta)) <= most * ROUNDING:
                raise Declined(f"{what} would bring the run's ε to {own:.4g}, beyond {whose} {most:g}")
        if demands.budget:
            others = [other for other in self._ledger.accounts() if other.run != account.run]
            if not (total := spent([*others, account], demands.max_delta)) <= demands.budget * ROUNDING:
                raise Declined(
                    f"{what} would bring this site's ε to {total:.4g} over all its runs, and its budget is "
                    f"{demands.budget:g}"
                )
        return total


def _plus(account: Account, cost: Gaussian, number: int) -> Account:
    counts = Counter({(multiplier, rate): count for multiplier, rate, count in account.releases})
    counts[cost.noise_multiplier, cost.sampling_rate] += cost.releases
    return Account(account.run, tuple((*kind, count) for kind, count in counts.items()), number, (*cost,))
