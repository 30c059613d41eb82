from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Abstention(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ABSTENTION_NONE: _ClassVar[Abstention]
    ABSTENTION_AWAITS_APPROVAL: _ClassVar[Abstention]
    ABSTENTION_NOT_APPROVED: _ClassVar[Abstention]
    ABSTENTION_PRIVACY: _ClassVar[Abstention]
    ABSTENTION_DATA: _ClassVar[Abstention]
    ABSTENTION_MODEL: _ClassVar[Abstention]

class Stage(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    STAGE_UNSPECIFIED: _ClassVar[Stage]
    STAGE_READING: _ClassVar[Stage]
    STAGE_DOWNLOADING: _ClassVar[Stage]
    STAGE_TRAINING: _ClassVar[Stage]
    STAGE_EVALUATING: _ClassVar[Stage]
    STAGE_UPLOADING: _ClassVar[Stage]

class Failure(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    FAILURE_UNSPECIFIED: _ClassVar[Failure]
    FAILURE_DIVERGED: _ClassVar[Failure]
    FAILURE_OUT_OF_RANGE: _ClassVar[Failure]
    FAILURE_DECLINED: _ClassVar[Failure]
    FAILURE_INELIGIBLE: _ClassVar[Failure]

class Phase(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PHASE_KEYS: _ClassVar[Phase]
    PHASE_SHARES: _ClassVar[Phase]
    PHASE_VECTOR: _ClassVar[Phase]
    PHASE_UNMASKING: _ClassVar[Phase]
ABSTENTION_NONE: Abstention
ABSTENTION_AWAITS_APPROVAL: Abstention
ABSTENTION_NOT_APPROVED: Abstention
ABSTENTION_PRIVACY: Abstention
ABSTENTION_DATA: Abstention
ABSTENTION_MODEL: Abstention
STAGE_UNSPECIFIED: Stage
STAGE_READING: Stage
STAGE_DOWNLOADING: Stage
STAGE_TRAINING: Stage
STAGE_EVALUATING: Stage
STAGE_UPLOADING: Stage
FAILURE_UNSPECIFIED: Failure
FAILURE_DIVERGED: Failure
FAILURE_OUT_OF_RANGE: Failure
FAILURE_DECLINED: Failure
FAILURE_INELIGIBLE: Failure
PHASE_KEYS: Phase
PHASE_SHARES: Phase
PHASE_VECTOR: Phase
PHASE_UNMASKING: Phase

class RedeemRequest(_message.Message):
    __slots__ = ("invitation", "public_key")
    INVITATION_FIELD_NUMBER: _ClassVar[int]
    PUBLIC_KEY_FIELD_NUMBER: _ClassVar[int]
    invitation: str
    public_key: bytes
    def __init__(self, invitation: _Optional[str] = ..., public_key: _Optional[bytes] = ...) -> None: ...

class Identity(_message.Message):
    __slots__ = ("client_id", "key_id", "expires")
    CLIENT_ID_FIELD_NUMBER: _ClassVar[int]
    KEY_ID_FIELD_NUMBER: _ClassVar[int]
    EXPIRES_FIELD_NUMBER: _ClassVar[int]
    client_id: str
    key_id: str
    expires: float
    def __init__(self, client_id: _Optional[str] = ..., key_id: _Optional[str] = ..., expires: _Optional[float] = ...) -> None: ...

class Caller(_message.Message):
    __slots__ = ("protocol_version", "client_id", "instance", "task_format", "run_id", "abstention", "open_runs")
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    CLIENT_ID_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    TASK_FORMAT_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    ABSTENTION_FIELD_NUMBER: _ClassVar[int]
    OPEN_RUNS_FIELD_NUMBER: _ClassVar[int]
    protocol_version: int
    client_id: str
    instance: str
    task_format: int
    run_id: str
    abstention: Abstention
    open_runs: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, protocol_version: _Optional[int] = ..., client_id: _Optional[str] = ..., instance: _Optional[str] = ..., task_format: _Optional[int] = ..., run_id: _Optional[str] = ..., abstention: _Optional[_Union[Abstention, str]] = ..., open_runs: _Optional[_Iterable[str]] = ...) -> None: ...

class Acknowledgement(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Blob(_message.Message):
    __slots__ = ("digest", "size", "encoding")
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    ENCODING_FIELD_NUMBER: _ClassVar[int]
    digest: str
    size: int
    encoding: str
    def __init__(self, digest: _Optional[str] = ..., size: _Optional[int] = ..., encoding: _Optional[str] = ...) -> None: ...

class Description(_message.Message):
    __slots__ = ("files", "schema_json", "format_json", "masks_statistics", "job_json", "end", "earlier_ends", "wait_seconds", "time", "has_queue")
    class FilesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Blob
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Blob, _Mapping]] = ...) -> None: ...
    class EarlierEndsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: End
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[End, _Mapping]] = ...) -> None: ...
    FILES_FIELD_NUMBER: _ClassVar[int]
    SCHEMA_JSON_FIELD_NUMBER: _ClassVar[int]
    FORMAT_JSON_FIELD_NUMBER: _ClassVar[int]
    MASKS_STATISTICS_FIELD_NUMBER: _ClassVar[int]
    JOB_JSON_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    EARLIER_ENDS_FIELD_NUMBER: _ClassVar[int]
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    HAS_QUEUE_FIELD_NUMBER: _ClassVar[int]
    files: _containers.MessageMap[str, Blob]
    schema_json: str
    format_json: str
    masks_statistics: bool
    job_json: str
    end: End
    earlier_ends: _containers.MessageMap[str, End]
    wait_seconds: float
    time: float
    has_queue: bool
    def __init__(self, files: _Optional[_Mapping[str, Blob]] = ..., schema_json: _Optional[str] = ..., format_json: _Optional[str] = ..., masks_statistics: bool = ..., job_json: _Optional[str] = ..., end: _Optional[_Union[End, _Mapping]] = ..., earlier_ends: _Optional[_Mapping[str, End]] = ..., wait_seconds: _Optional[float] = ..., time: _Optional[float] = ..., has_queue: bool = ...) -> None: ...

class CheckInRequest(_message.Message):
    __slots__ = ("caller", "bundle_sha256", "schema_sha256", "statistics", "earlier_instances", "wants_model", "job_sha256", "participations", "last_participation", "wants_linked")
    CALLER_FIELD_NUMBER: _ClassVar[int]
    BUNDLE_SHA256_FIELD_NUMBER: _ClassVar[int]
    SCHEMA_SHA256_FIELD_NUMBER: _ClassVar[int]
    STATISTICS_FIELD_NUMBER: _ClassVar[int]
    EARLIER_INSTANCES_FIELD_NUMBER: _ClassVar[int]
    WANTS_MODEL_FIELD_NUMBER: _ClassVar[int]
    JOB_SHA256_FIELD_NUMBER: _ClassVar[int]
    PARTICIPATIONS_FIELD_NUMBER: _ClassVar[int]
    LAST_PARTICIPATION_FIELD_NUMBER: _ClassVar[int]
    WANTS_LINKED_FIELD_NUMBER: _ClassVar[int]
    caller: Caller
    bundle_sha256: str
    schema_sha256: str
    statistics: Statistics
    earlier_instances: _containers.RepeatedScalarFieldContainer[str]
    wants_model: bool
    job_sha256: str
    participations: int
    last_participation: int
    wants_linked: bool
    def __init__(self, caller: _Optional[_Union[Caller, _Mapping]] = ..., bundle_sha256: _Optional[str] = ..., schema_sha256: _Optional[str] = ..., statistics: _Optional[_Union[Statistics, _Mapping]] = ..., earlier_instances: _Optional[_Iterable[str]] = ..., wants_model: bool = ..., job_sha256: _Optional[str] = ..., participations: _Optional[int] = ..., last_participation: _Optional[int] = ..., wants_linked: bool = ...) -> None: ...

class Statistics(_message.Message):
    __slots__ = ("counts", "sums", "squares")
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    SUMS_FIELD_NUMBER: _ClassVar[int]
    SQUARES_FIELD_NUMBER: _ClassVar[int]
    counts: _containers.RepeatedScalarFieldContainer[float]
    sums: _containers.RepeatedScalarFieldContainer[float]
    squares: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, counts: _Optional[_Iterable[float]] = ..., sums: _Optional[_Iterable[float]] = ..., squares: _Optional[_Iterable[float]] = ...) -> None: ...

class CheckInReply(_message.Message):
    __slots__ = ("lease", "wait", "end", "bundle_changed", "newest")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    WAIT_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    BUNDLE_CHANGED_FIELD_NUMBER: _ClassVar[int]
    NEWEST_FIELD_NUMBER: _ClassVar[int]
    lease: Lease
    wait: Wait
    end: End
    bundle_changed: Acknowledgement
    newest: Model
    def __init__(self, lease: _Optional[_Union[Lease, _Mapping]] = ..., wait: _Optional[_Union[Wait, _Mapping]] = ..., end: _Optional[_Union[End, _Mapping]] = ..., bundle_changed: _Optional[_Union[Acknowledgement, _Mapping]] = ..., newest: _Optional[_Union[Model, _Mapping]] = ...) -> None: ...

class Model(_message.Message):
    __slots__ = ("round", "weights", "extras", "run_id", "counted_round", "personal")
    class ExtrasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Blob
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Blob, _Mapping]] = ...) -> None: ...
    ROUND_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    EXTRAS_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    COUNTED_ROUND_FIELD_NUMBER: _ClassVar[int]
    PERSONAL_FIELD_NUMBER: _ClassVar[int]
    round: int
    weights: Blob
    extras: _containers.MessageMap[str, Blob]
    run_id: str
    counted_round: int
    personal: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, round: _Optional[int] = ..., weights: _Optional[_Union[Blob, _Mapping]] = ..., extras: _Optional[_Mapping[str, Blob]] = ..., run_id: _Optional[str] = ..., counted_round: _Optional[int] = ..., personal: _Optional[_Iterable[str]] = ...) -> None: ...

class HeartbeatRequest(_message.Message):
    __slots__ = ("caller", "weights_round", "stage", "stalled_seconds")
    CALLER_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_ROUND_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    STALLED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    caller: Caller
    weights_round: int
    stage: Stage
    stalled_seconds: float
    def __init__(self, caller: _Optional[_Union[Caller, _Mapping]] = ..., weights_round: _Optional[int] = ..., stage: _Optional[_Union[Stage, str]] = ..., stalled_seconds: _Optional[float] = ...) -> None: ...

class HeartbeatReply(_message.Message):
    __slots__ = ("abandon", "next_seconds", "end")
    ABANDON_FIELD_NUMBER: _ClassVar[int]
    NEXT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    abandon: bool
    next_seconds: float
    end: End
    def __init__(self, abandon: bool = ..., next_seconds: _Optional[float] = ..., end: _Optional[_Union[End, _Mapping]] = ...) -> None: ...

class Lease(_message.Message):
    __slots__ = ("id", "task_json", "weights", "manifest_sha256", "heartbeat_seconds", "extras", "run_id", "counted_round", "keep_states")
    class ExtrasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Blob
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Blob, _Mapping]] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    TASK_JSON_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    MANIFEST_SHA256_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    EXTRAS_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    COUNTED_ROUND_FIELD_NUMBER: _ClassVar[int]
    KEEP_STATES_FIELD_NUMBER: _ClassVar[int]
    id: str
    task_json: str
    weights: Blob
    manifest_sha256: str
    heartbeat_seconds: float
    extras: _containers.MessageMap[str, Blob]
    run_id: str
    counted_round: int
    keep_states: int
    def __init__(self, id: _Optional[str] = ..., task_json: _Optional[str] = ..., weights: _Optional[_Union[Blob, _Mapping]] = ..., manifest_sha256: _Optional[str] = ..., heartbeat_seconds: _Optional[float] = ..., extras: _Optional[_Mapping[str, Blob]] = ..., run_id: _Optional[str] = ..., counted_round: _Optional[int] = ..., keep_states: _Optional[int] = ...) -> None: ...

class LinkedProgram(_message.Message):
    __slots__ = ("variables", "stages", "statistics", "optimize")
    class Tensor(_message.Message):
        __slots__ = ("name", "shape")
        NAME_FIELD_NUMBER: _ClassVar[int]
        SHAPE_FIELD_NUMBER: _ClassVar[int]
        name: str
        shape: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, name: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ...) -> None: ...
    class Variable(_message.Message):
        __slots__ = ("role", "name", "key", "tensors", "is_vector", "accumulates")
        ROLE_FIELD_NUMBER: _ClassVar[int]
        NAME_FIELD_NUMBER: _ClassVar[int]
        KEY_FIELD_NUMBER: _ClassVar[int]
        TENSORS_FIELD_NUMBER: _ClassVar[int]
        IS_VECTOR_FIELD_NUMBER: _ClassVar[int]
        ACCUMULATES_FIELD_NUMBER: _ClassVar[int]
        role: str
        name: str
        key: str
        tensors: _containers.RepeatedCompositeFieldContainer[LinkedProgram.Tensor]
        is_vector: bool
        accumulates: bool
        def __init__(self, role: _Optional[str] = ..., name: _Optional[str] = ..., key: _Optional[str] = ..., tensors: _Optional[_Iterable[_Union[LinkedProgram.Tensor, _Mapping]]] = ..., is_vector: bool = ..., accumulates: bool = ...) -> None: ...
    class Graph(_message.Message):
        __slots__ = ("method", "model", "over_data", "piece_size", "results")
        class ResultsEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: str
            def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
        METHOD_FIELD_NUMBER: _ClassVar[int]
        MODEL_FIELD_NUMBER: _ClassVar[int]
        OVER_DATA_FIELD_NUMBER: _ClassVar[int]
        PIECE_SIZE_FIELD_NUMBER: _ClassVar[int]
        RESULTS_FIELD_NUMBER: _ClassVar[int]
        method: str
        model: bytes
        over_data: bool
        piece_size: int
        results: _containers.ScalarMap[str, str]
        def __init__(self, method: _Optional[str] = ..., model: _Optional[bytes] = ..., over_data: bool = ..., piece_size: _Optional[int] = ..., results: _Optional[_Mapping[str, str]] = ...) -> None: ...
    VARIABLES_FIELD_NUMBER: _ClassVar[int]
    STAGES_FIELD_NUMBER: _ClassVar[int]
    STATISTICS_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZE_FIELD_NUMBER: _ClassVar[int]
    variables: _containers.RepeatedCompositeFieldContainer[LinkedProgram.Variable]
    stages: _containers.RepeatedCompositeFieldContainer[LinkedProgram.Graph]
    statistics: LinkedProgram.Graph
    optimize: bool
    def __init__(self, variables: _Optional[_Iterable[_Union[LinkedProgram.Variable, _Mapping]]] = ..., stages: _Optional[_Iterable[_Union[LinkedProgram.Graph, _Mapping]]] = ..., statistics: _Optional[_Union[LinkedProgram.Graph, _Mapping]] = ..., optimize: bool = ...) -> None: ...

class Wait(_message.Message):
    __slots__ = ("seconds", "upcoming")
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    UPCOMING_FIELD_NUMBER: _ClassVar[int]
    seconds: float
    upcoming: Blob
    def __init__(self, seconds: _Optional[float] = ..., upcoming: _Optional[_Union[Blob, _Mapping]] = ...) -> None: ...

class End(_message.Message):
    __slots__ = ("error",)
    ERROR_FIELD_NUMBER: _ClassVar[int]
    error: str
    def __init__(self, error: _Optional[str] = ...) -> None: ...

class DownloadRequest(_message.Message):
    __slots__ = ("caller", "digest", "offset", "chunk_bytes")
    CALLER_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    CHUNK_BYTES_FIELD_NUMBER: _ClassVar[int]
    caller: Caller
    digest: str
    offset: int
    chunk_bytes: int
    def __init__(self, caller: _Optional[_Union[Caller, _Mapping]] = ..., digest: _Optional[str] = ..., offset: _Optional[int] = ..., chunk_bytes: _Optional[int] = ...) -> None: ...

class Chunk(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class UploadChunk(_message.Message):
    __slots__ = ("caller", "lease_id", "offset", "data")
    CALLER_FIELD_NUMBER: _ClassVar[int]
    LEASE_ID_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    caller: Caller
    lease_id: str
    offset: int
    data: bytes
    def __init__(self, caller: _Optional[_Union[Caller, _Mapping]] = ..., lease_id: _Optional[str] = ..., offset: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class UploadReply(_message.Message):
    __slots__ = ("received",)
    RECEIVED_FIELD_NUMBER: _ClassVar[int]
    received: int
    def __init__(self, received: _Optional[int] = ...) -> None: ...

class ReportRequest(_message.Message):
    __slots__ = ("caller", "lease_id", "result", "failure")
    CALLER_FIELD_NUMBER: _ClassVar[int]
    LEASE_ID_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    caller: Caller
    lease_id: str
    result: Result
    failure: Failure
    def __init__(self, caller: _Optional[_Union[Caller, _Mapping]] = ..., lease_id: _Optional[str] = ..., result: _Optional[_Union[Result, _Mapping]] = ..., failure: _Optional[_Union[Failure, str]] = ...) -> None: ...

class Result(_message.Message):
    __slots__ = ("scalars", "vectors", "upload", "manifest_sha256", "statistics")
    class ScalarsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    SCALARS_FIELD_NUMBER: _ClassVar[int]
    VECTORS_FIELD_NUMBER: _ClassVar[int]
    UPLOAD_FIELD_NUMBER: _ClassVar[int]
    MANIFEST_SHA256_FIELD_NUMBER: _ClassVar[int]
    STATISTICS_FIELD_NUMBER: _ClassVar[int]
    scalars: _containers.ScalarMap[str, float]
    vectors: _containers.RepeatedScalarFieldContainer[str]
    upload: Blob
    manifest_sha256: str
    statistics: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, scalars: _Optional[_Mapping[str, float]] = ..., vectors: _Optional[_Iterable[str]] = ..., upload: _Optional[_Union[Blob, _Mapping]] = ..., manifest_sha256: _Optional[str] = ..., statistics: _Optional[_Iterable[float]] = ...) -> None: ...

class ReportReply(_message.Message):
    __slots__ = ("refusal",)
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    refusal: str
    def __init__(self, refusal: _Optional[str] = ...) -> None: ...

class ExchangeRequest(_message.Message):
    __slots__ = ("caller", "lease_id", "phase", "keys", "examples", "min_cohort", "items")
    class ItemsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: bytes
        def __init__(self, key: _Optional[int] = ..., value: _Optional[bytes] = ...) -> None: ...
    CALLER_FIELD_NUMBER: _ClassVar[int]
    LEASE_ID_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    EXAMPLES_FIELD_NUMBER: _ClassVar[int]
    MIN_COHORT_FIELD_NUMBER: _ClassVar[int]
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    caller: Caller
    lease_id: str
    phase: Phase
    keys: bytes
    examples: int
    min_cohort: int
    items: _containers.ScalarMap[int, bytes]
    def __init__(self, caller: _Optional[_Union[Caller, _Mapping]] = ..., lease_id: _Optional[str] = ..., phase: _Optional[_Union[Phase, str]] = ..., keys: _Optional[bytes] = ..., examples: _Optional[int] = ..., min_cohort: _Optional[int] = ..., items: _Optional[_Mapping[int, bytes]] = ...) -> None: ...

class ExchangeReply(_message.Message):
    __slots__ = ("prompt", "refusal")
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    prompt: Prompt
    refusal: str
    def __init__(self, prompt: _Optional[_Union[Prompt, _Mapping]] = ..., refusal: _Optional[str] = ...) -> None: ...

class Prompt(_message.Message):
    __slots__ = ("phase", "seat", "clients", "items", "total_weight")
    class ItemsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: bytes
        def __init__(self, key: _Optional[int] = ..., value: _Optional[bytes] = ...) -> None: ...
    PHASE_FIELD_NUMBER: _ClassVar[int]
    SEAT_FIELD_NUMBER: _ClassVar[int]
    CLIENTS_FIELD_NUMBER: _ClassVar[int]
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    phase: Phase
    seat: int
    clients: int
    items: _containers.ScalarMap[int, bytes]
    total_weight: float
    def __init__(self, phase: _Optional[_Union[Phase, str]] = ..., seat: _Optional[int] = ..., clients: _Optional[int] = ..., items: _Optional[_Mapping[int, bytes]] = ..., total_weight: _Optional[float] = ...) -> None: ...
