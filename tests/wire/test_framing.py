import pytest
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st

from fedort.wire import federation_pb2 as pb
from fedort.wire.framing import frame, unframe

headers = st.builds(pb.UploadChunk, lease_id=st.text(max_size=200), offset=st.integers(0, 2**64 - 1))


@given(headers, st.sampled_from([0, 1, 127, 128, 2**14, 2**20]))
def test_protobuf_reads_what_is_framed_and_the_reverse(header, size):
    whole = pb.UploadChunk(lease_id=header.lease_id, offset=header.offset, data=b"x" * size)
    assert pb.UploadChunk.FromString(frame(header, whole.data)) == whole
    message, data = unframe(pb.UploadChunk, whole.SerializeToString())
    assert (message, data) == (header, whole.data) and isinstance(data, memoryview) == bool(size)


pieces = st.one_of(
    st.binary(max_size=4),
    st.builds(frame, headers, st.binary(max_size=9)),
    headers.map(lambda h: h.SerializeToString()),
)


@given(st.lists(pieces, max_size=4).map(b"".join))
def test_any_bytes_mean_what_they_do_to_protobuf(content):
    try:
        expected = pb.UploadChunk.FromString(content)
    except DecodeError:
        with pytest.raises(DecodeError):
            unframe(pb.UploadChunk, content)
    else:
        message, data = unframe(pb.UploadChunk, content)
        assert (message.lease_id, message.offset, data) == (expected.lease_id, expected.offset, expected.data)
