"""The adapter for `local_rule=`: release 1's three rules, which travel by name and not as a program.

Every device traces them for itself, so devices and servers of release 1 can still take part.
"""

from msgspec.structs import replace

from fedort.aggregation.server_rules import ServerRule
from fedort.algorithms.algorithm import Algorithm
from fedort.algorithms.fednova import FedNova, FedNovaServer
from fedort.algorithms.fedprox import FedProx
from fedort.algorithms.scaffold import Scaffold, ScaffoldServer
from fedort.algorithms.tracing.tracer import trace
from fedort.config.experiment import Experiment
from fedort.config.settings import LocalSettings
from fedort.core.errors import InputError
from fedort.rounds.local_rules import ControlVariates, LocalRule, NormalizedSteps, Proximal
from fedort.rounds.personal import ParameterSplit
from fedort.rounds.program import Program


def algorithm_for(rule: LocalRule | None, local: LocalSettings) -> Algorithm:
    match rule:
        case Proximal():
            return FedProx(rule.mu)
        case ControlVariates():
            return Scaffold()
        case NormalizedSteps():
            return FedNova(local)
    return Algorithm()


def server_rule_for(rule: LocalRule | None, inner: ServerRule) -> ServerRule:
    """The strategy's server rule, with whatever the local rule needs of the server."""
    match rule:
        case ControlVariates():
            return ScaffoldServer(inner)
        case NormalizedSteps():
            return FedNovaServer(inner)
    return inner


def program_for(rule: LocalRule | None, local: LocalSettings, split: ParameterSplit) -> Program:
    """The rule's program, with the channels of release 1's wire and stored states."""
    program = trace(algorithm_for(rule, local), local, split).program
    variables = program.variables
    if isinstance(rule, ControlVariates):
        variables = tuple(replace(variable, key="control") for variable in variables)
    elif isinstance(rule, NormalizedSteps):  # the server works out the steps, in `local_rules.implied`
        variables = tuple(replace(v, role="scratch") if v.role == "sent" else v for v in variables)
    return replace(program, variables=variables)


def check(rule: LocalRule | None, experiment: Experiment, weighted: bool, is_plain_mean: bool) -> None:
    """Refuse the settings under which a rule is unsound."""
    if not isinstance(rule, ControlVariates | NormalizedSteps):
        return
    is_scaffold = isinstance(rule, ControlVariates)
    name, released = ("SCAFFOLD", "control variates") if is_scaffold else ("FedNova", "step counts")
    if experiment.privacy.clips_updates:  # release 1's devices clip Δ alone
        raise InputError(
            f"differential privacy does not go with {name}: its {released} would be released without noise"
        )
    if experiment.local.optimizer != "sgd":
        raise InputError(f'{name} takes Δ for a sum of gradient steps, so it needs local.optimizer = "sgd"')
    if not is_plain_mean:
        raise InputError(f"{name} corrects the mean of one round, so it takes no reducer and no buffering")
    if is_scaffold and weighted:
        raise InputError("SCAFFOLD's control variates are an unweighted mean, so it needs weighted=False")
    if is_scaffold and not experiment.local.lr:
        raise InputError("SCAFFOLD divides by local.lr, which is 0")
    if is_scaffold and any(group.scale(experiment.local.lr) is not None for group in experiment.local.groups):
        raise InputError("SCAFFOLD's control variates assume one learning rate, so local.groups can set none")
