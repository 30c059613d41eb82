"""Everything that a program can be written against. It must keep working, so only add to public_api.txt.

Run as a module, this writes that file.
"""

import inspect
from pathlib import Path

import msgspec

import fedort
from fedort.cli.commands import fedort as commands
from fedort.core.manifest import Parameter
from fedort.engine.loop import Progress
from fedort.sweeping.results import Results
from fedort.wire import federation_pb2 as pb

PINNED = Path(__file__).with_name("public_api.txt")
# Users are given these, or get them from a class method, and never call them.
GIVEN = {
    "Activity",
    "Round",
    "Aggregate",
    "Updates",
    "Reducer",
    "ServerRule",
    "Progress",
    "Results",
    "Parameter",
}
INTERNAL = ("strategies.NormalizedSteps.effective",)


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters if p.name != "self"]))


def describe(name, thing):
    if inspect.isroutine(thing):
        yield name + signature(thing)
    elif name == "strategies":
        for member in thing.__all__:
            yield from describe(f"{name}.{member}", getattr(thing, member))
    elif not inspect.isclass(thing):
        yield name
    elif issubclass(thing, Exception):
        yield f"{name} < {', '.join(base.__name__ for base in thing.__bases__)}"
    else:
        yield name + (
            signature(thing.__init__) if "__init__" in vars(thing) and thing.__name__ not in GIVEN else ""
        )
        for member in sorted({*vars(thing), *inspect.get_annotations(thing)}):
            if not member.startswith("_") or member in ("__call__", "__enter__"):
                yield from describe(f"{name}.{member}", getattr(thing, member, None))


def keys(kind, place):
    """Each experiment key, with any plain default."""
    for inner in getattr(kind, "types", ()) or filter(None, [getattr(kind, "item_type", None)]):
        yield from keys(inner, place)
    for field in getattr(kind, "fields", ()):
        is_plain = isinstance(field.default, int | float | str | tuple)
        yield f"{place}{field.name}" + f" = {field.default!r}" * is_plain
        yield from keys(field.type, f"{place}{field.name}.")
    for name, defaults in getattr(getattr(kind, "cls", None), "KINDS", {}).items():
        stated = (f"{k}={v}" if isinstance(v, int | float) else k for k, v in defaults.items())
        yield f"{place[:-1]}: {name}({', '.join(stated)})"


def surface():
    things = {name: getattr(fedort, name) for name in fedort.__all__}
    things |= {f"({kind.__name__})": kind for kind in (Parameter, Progress, Results)}
    lines = [
        line
        for name, thing in things.items()
        for line in describe(name, thing)
        if not line.startswith(INTERNAL)
    ]
    for name, command in commands.commands.items():
        lines.append(f"fedort {name}")
        lines += [f"fedort {name} {'|'.join(option.opts)}" for option in command.params]
    lines += keys(msgspec.inspect.type_info(fedort.Experiment), "key ")
    lines += [f"rpc {method.name}" for method in pb.DESCRIPTOR.services_by_name["Federation"].methods]
    for message in pb.DESCRIPTOR.message_types_by_name.values():
        lines += [f"wire {message.name}.{field.name} = {field.number}" for field in message.fields]
    return lines


def test_names_signatures_options_keys_and_messages():
    assert surface() == PINNED.read_text().splitlines()
    assert dir(fedort) == sorted(fedort.__all__)
    assert not hasattr(fedort, "Coordinator")


def test_importing_fedort_loads_no_heavy_library(cli):
    script = "import sys, fedort.cli; print({'numpy', 'onnx', 'onnxruntime', 'grpc'} & sys.modules.keys())"
    assert cli.python("-c", script).exits(0).stdout == "set()\n"


if __name__ == "__main__":
    PINNED.write_text("\n".join(surface()) + "\n")
