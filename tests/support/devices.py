"""A device that speaks the protocol call by call, so that a test can make it go wrong."""

import secrets

import grpc
import numpy as np
import pytest

from fedort.store.bundle import INDEX
from fedort.store.operations import read_operations
from fedort.store.run import read_checkpoint
from fedort.wire import federation_pb2 as pb
from fedort.wire import protocol
from fedort.wire.federation_pb2_grpc import FederationStub
from tests.support.commands import PATIENCE, eventually
from tests.support.federation import assert_same_weights, initial_weights


class Device:
    def __init__(self, address, name, version=protocol.VERSION, tls=None):
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        self.channel = (
            grpc.secure_channel(address, tls, options) if tls else grpc.insecure_channel(address, options)
        )
        self.stub = FederationStub(self.channel)
        self.caller = pb.Caller(protocol_version=version, client_id=name, instance=secrets.token_hex(8))
        self.lease = None

    def describe(self):
        return self.stub.Describe(self.caller, PATIENCE).files

    def check_in(self, bundle=None):
        request = pb.CheckInRequest(caller=self.caller, bundle_sha256=bundle or self.describe()[INDEX].digest)
        return self.stub.CheckIn(request, PATIENCE)

    def take_lease(self):
        def granted():
            self.lease = self.check_in().lease
            return self.lease.id

        eventually(granted, "a lease")
        return protocol.decode_task(self.lease.task_json)

    def download(self, digest, offset=0):
        request = pb.DownloadRequest(caller=self.caller, digest=digest, offset=offset)
        return b"".join(chunk.data for chunk in self.stub.Download(request, PATIENCE))

    def delta(self, value):
        return np.full(self.lease.weights.size // 4, value, "<f4").tobytes()

    def upload(self, data, offset=0):
        chunk = pb.UploadChunk(caller=self.caller, lease_id=self.lease.id, offset=offset, data=data)
        return self.stub.Upload(iter([chunk]), PATIENCE).received

    def report(self, content, **changes):
        """The server's refusal, if any."""
        result = {
            "scalars": {"examples": 1, "loss": 1},
            "vectors": ["delta"],
            "upload": protocol.describe(memoryview(content)),
            "manifest_sha256": self.lease.manifest_sha256,
        }
        return self._report(result=pb.Result(**result | changes))

    def send(self, content, **changes):
        self.upload(content)
        return self.report(content, **changes)

    def fail(self, failure=pb.FAILURE_UNSPECIFIED):
        self._report(failure=failure)

    def leave(self):
        self.stub.Leave(self.caller, PATIENCE)

    def _report(self, **outcome):
        request = pb.ReportRequest(caller=self.caller, lease_id=self.lease.id, **outcome)
        return self.stub.Report(request, PATIENCE).refusal


def leased(server, name, **options):
    device = Device(server.address, name, **options)
    device.take_lease()
    return device


def assert_only_counts(server, device, value=0.25):
    """The device sends a sound update, and the run ends with that alone."""
    assert device.send(device.delta(value)) == ""
    device.leave()
    run = server.wait(PATIENCE)
    assert read_checkpoint(run.folder, 1).cohort == (device.caller.client_id,)
    assert_same_weights(run.weights(), {name: array + value for name, array in initial_weights().items()})


def counts_so_far(server):
    """The calls, refusals and traffic of a run that cannot end meanwhile."""
    return server._host.board.service.manager.monitor


def counts_at_the_end(server):
    """The same, as stored once the run is over."""
    return read_operations(server.wait(PATIENCE).folder)


def status_of(call, *arguments):
    with pytest.raises(grpc.RpcError) as caught:
        call(*arguments)
    return caught.value.code().name, caught.value.details()
