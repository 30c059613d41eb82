"""Downloads the program that a task names, and checks it as a bundle is checked."""

import io

import msgspec

from fedort.client.bundle_checks import check_graph, check_size
from fedort.client.connection import Connection
from fedort.core.errors import FedortError, InputError
from fedort.rounds.messages import Task
from fedort.rounds.program import PROGRAM, Program
from fedort.wire import federation_pb2 as pb
from fedort.wire.protocol import VectorDigest

_RESERVED = {"delta", "weights", "personal", "residual", "asked", "scalars", "packed", "count"}


def fetch_program(connection: Connection, lease: pb.Lease, task: Task, max_bytes: int) -> Program:
    blob, content = lease.extras[PROGRAM], io.BytesIO()
    check_size("algorithm", blob.size, max_bytes)
    connection.download(blob, content, VectorDigest, task.round)
    try:
        program = msgspec.msgpack.decode(content.getbuffer(), type=Program)
    except msgspec.DecodeError as error:
        raise InputError(
            f"the server sent an algorithm that this fedort cannot run ({error}); upgrade it"
        ) from None
    sizes = [size for variable in program.variables for shape in variable.tensors.values() for size in shape]
    keys = [variable.key for variable in program.variables]
    # A key that is used twice, or is one of ours, could carry a value past the clipping and the noise.
    is_sound = min(sizes, default=0) >= 0 and len(set(keys) - _RESERVED) == len(keys)
    if not (is_sound and task.algorithm and program.fingerprint == task.algorithm.fingerprint):
        raise FedortError("the server's algorithm is refused: it is inconsistent, or not the task's")
    check_size("algorithm's variables", 4 * sum(variable.size for variable in program.variables), max_bytes)
    for stage in program.stages:
        check_graph("the algorithm", stage.graph, may_call=True)
    for graph in (
        graph for part in program.parts.values() for graph in (part.portable, *part.forms.values())
    ):
        check_graph("the algorithm's loss", graph)
    return program
