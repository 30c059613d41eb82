"""Load a bundle into the engine that was chosen."""

import gc

from fedort.engine.compute import Compute
from fedort.engine.cross_check import cross_check
from fedort.engine.faults import trying_to
from fedort.engine.gpu.availability import checks_are_on
from fedort.engine.module import TrainingModule
from fedort.engine.portable import PortableModule
from fedort.engine.training import OrtModule
from fedort.rounds.program import Program
from fedort.store.bundle import Bundle


def load_module(bundle: Bundle, program: Program, compute: Compute) -> TrainingModule:
    """The bundle's model on the chosen engine and device, with the program that trains it."""
    if "auto" in (compute.engine, compute.device):  # a worker does not try its GPU all over again
        compute = compute.resolved()
    bundle.check_engine(compute.engine)
    kind = OrtModule if compute.engine == "training" else PortableModule
    with trying_to("load the model"):
        if compute.gpu and checks_are_on():
            cross_check(bundle, compute, kind)
        module = kind(bundle, program, compute)
    if bundle.is_large:
        gc.collect()  # the graphs that were linked, which a deep model has tens of megabytes of
    return module
