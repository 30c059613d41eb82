"""A tab makes the same bytes and statistics of its work as a Python device, and joins the same sums."""

import base64
import json
import math
import subprocess
from fractions import Fraction
from itertools import chain
from pathlib import Path

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

from fedort.client.demands import Demands
from fedort.client.sending import Declined
from fedort.codecs.packing import Packing, as_bytes
from fedort.config.settings import Compression, LocalSettings, Schema
from fedort.config.settings.training import Length, LrSchedule, ParameterGroup
from fedort.core.manifest import Manifest
from fedort.core.signature import IGNORED, Prediction
from fedort.engine.evaluator import as_fed
from fedort.metrics.statistics import Layout, Tally
from fedort.privacy.clipping import norm_of
from fedort.privacy.noise import secret_noise
from fedort.rounds.local_rules import ControlVariates, NormalizedSteps, Proximal
from fedort.rounds.messages import Clipping, Limits, Masking, NoisyMoments, Shares, Task, Update, Wanted
from fedort.rounds.personal import ParameterSplit
from fedort.rounds.program import Program, Traced, Variable
from fedort.secure_aggregation.exact_sums import encoding_for
from fedort.secure_aggregation.graph import design
from fedort.secure_aggregation.masker import Masker
from fedort.secure_aggregation.phases import Phase
from fedort.secure_aggregation.unmasker import Unmasker
from fedort.store.site_record import RunRecord
from fedort.strategies.stages import Stages
from fedort.wire import federation_pb2 as pb
from fedort.wire import protocol
from fedort.wire.job import Job, encode_job

pytestmark = pytest.mark.web

DRIVER = Path(__file__).parents[2] / "client/web/test/sending/driver.ts"
TRAIN = Task("train", 3, 2**63 - 1, LocalSettings(steps=5, batch_size=8))
MASKING = Masking(16, 1 / 3, 0.05)


def encoded(value):
    array = np.frombuffer(value, np.uint8) if isinstance(value, bytes | memoryview) else value
    return {"dtype": array.dtype.name, "base64": base64.b64encode(array.tobytes()).decode()}


def decoded(keys):
    return np.frombuffer(base64.b64decode(keys["base64"]), keys["dtype"]) if "base64" in keys else keys


@pytest.fixture(scope="module")
def tab():
    """Calls one of the driver's functions."""
    with subprocess.Popen(["node", DRIVER], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as node:

        def call(*given):
            print(json.dumps(given, default=encoded), file=node.stdin, flush=True)
            answer = json.loads(node.stdout.readline(), object_hook=decoded)
            assert "error" not in answer, answer["error"]
            return answer["result"]

        yield call


class Setting:
    """A task, for a model with BatchNorm and an algorithm that sends a vector and a small tensor."""

    def __init__(self, task, size=301):
        self.task = task
        self.manifest = Manifest.pack([("w", (size,), "weight"), ("mean", (3,), "statistic")])
        self.variables = (
            Variable("sent", "c", "sent/c", {"c": (size,)}, is_vector=True, accumulates=True),
            Variable("kept", "c", "kept/c", {"own": (size,)}, is_vector=True),
            Variable("sent", "n", "sent/n", {"n": (2, 2)}, is_vector=False),
        )
        self.stages = Stages(task, ParameterSplit(self.manifest), Program("", self.variables, ()))
        self.packing = self.stages.packing
        self.sent = {
            "task": protocol.encode_task(task),
            "parameters": msgspec.to_builtins(self.manifest.parameters),
            "variables": [
                msgspec.to_builtins(v)
                | {"isVector": v.is_vector, "tensors": [{"shape": shape} for shape in v.tensors.values()]}
                for v in self.variables
            ],
        }

    def vectors(self, draw):
        return {name: draw(size).astype(np.float32) for name, size in self.packing.sizes.items()}

    def in_python(self, client, vectors, state, examples=19):
        scalars = self.task.scalars(examples, 0.7 * self.task.local.examples_seen(examples))
        copies = {name: vector.copy() for name, vector in vectors.items()}
        return self.stages.outgoing(client, copies, scalars, state, secret_noise)

    def in_tab(self, tab, client, vectors, state, examples=19):
        trained = {"vectors": vectors, "kept": state, "examples": examples, "loss": 0.7}
        made = tab("outgoing", self.sent, client, trained, state)
        return made["update"], made["kept"]


EVERY_KEY = LocalSettings(
    epochs=(1, 900),
    batch_size=7,
    lr=0.1,
    momentum=0.5,
    weight_decay=0.1,
    schedule=LrSchedule(kind="cosine"),
    nesterov=True,
    clip_norm=1.0,
    groups=(ParameterGroup(match=("w",), lr=0.2),),
    clients={"seed": Length(steps=(2, 500)), "zoë": Length(epochs=3), "bob": Length()},
    micro_batch_size=2,
)
TASKS = [
    replace(TRAIN, local=EVERY_KEY, rule=Proximal(0.1), holdout=0.2, attempt=1, weighted=False),
    replace(TRAIN, local=LocalSettings(optimizer="adam", betas=(0.5, 0.6), eps=0.1), rule=ControlVariates()),
    replace(TRAIN, rule=NormalizedSteps(), compression=Compression(kind="top-k").resolved(), limits=Limits()),
    replace(TRAIN, algorithm=Traced("f", True), clipping=Clipping(1, True, 2, 3), shares=Shares(0.5, 2)),
    replace(TRAIN, kind="evaluate", personal=("w",), scope="test", wanted=Wanted(("a",), 1, (b"\xff",))),
    replace(TRAIN, kind="measure", moments=NoisyMoments((0,), (1,), False, 2), masking=MASKING),
]


def test_the_tasks_below_have_every_key_that_a_server_can_send():
    sent = [msgspec.to_builtins(task) for task in TASKS]
    assert {key for task in sent for key in task} == set(Task.__struct_fields__) - {"dp_sgd"}
    assert {key for task in sent for key in task["local"]} == set(LocalSettings.__struct_fields__)


@pytest.mark.parametrize("task", TASKS)
def test_a_task_means_the_same(tab, task):
    for client in "ada", "seed", "zoë", "bob":
        local = task.for_client(client).local
        assert tab("derived", protocol.encode_task(task), client, 45) == [
            *(str(task.seed), task.version, task.keeps_state, task.draws_noise, task.is_private),
            *(local.step_count(45), local.examples_seen(45)),
        ]


DRAWS = {
    "normal": lambda rng, n: rng.normal(size=n),
    "wide": lambda rng, n: rng.normal(size=n) * 10 ** rng.uniform(-12, 6, n),
    "subnormal": lambda rng, n: rng.normal(size=n) * 1e-41,
    "tied": lambda rng, n: rng.integers(-2, 3, n) * -0.25,
    "zero": lambda rng, n: np.zeros(n),
}
CODECS = [
    *(Compression(kind=kind) for kind in ("none", "fp16", "int8")),
    Compression(kind="top-k", fraction=0.5, error_feedback=True),
    Compression(kind="top-k"),
]


@pytest.mark.parametrize("clipping", [None, Clipping(0.3, adaptive=True)], ids=["plain", "clipped"])
@pytest.mark.parametrize("compression", CODECS, ids=lambda codec: codec.kind)
def test_an_update_has_the_same_bytes_and_leaves_the_same_state(tab, compression, clipping):
    rng = np.random.default_rng(0)
    for size, draw in ((size, draw) for size in (1, 5, 1024, 2503) for draw in DRAWS.values()):
        setting, state = Setting(replace(TRAIN, compression=compression, clipping=clipping), size), {}
        for _ in range(2):
            vectors = setting.vectors(lambda n, draw=draw: draw(rng, n))
            expected, kept = setting.in_python("zoë", vectors, state)
            kept["kept/c"] = state.get("kept/c", 0) + expected.vectors["sent/c"]
            update, state = setting.in_tab(tab, "zoë", vectors, state)
            assert update["packed"].tobytes() == bytes(as_bytes(expected.packed))
            names = ["unclipped"] if clipping else ["examples", "loss"]
            assert update["scalars"] == {name: expected.scalars[name] for name in names}
            np.testing.assert_equal(state, kept)
            assert not clipping or norm_of(*setting.packing.unpack(update["packed"]).values()) <= 0.3


HALVES = np.arange(2**16, dtype=np.uint16).view(np.float16)


def assert_packed_alike(tab, kind, values):
    setting = Setting(replace(TRAIN, compression=Compression(kind=kind)), len(values))
    vectors = setting.vectors(lambda n: np.resize(values, n))
    packed = setting.in_tab(tab, "ada", vectors, {})[0]["packed"]
    assert packed.tobytes() == bytes(as_bytes(setting.in_python("ada", vectors, {})[0].packed))


def test_halves_round_to_even_at_every_midpoint(tab):
    exact = HALVES[:0x7800].astype(np.float32)
    middles = (exact[:-1] + exact[1:]) / 2
    values = np.concatenate([middles, -np.nextafter(middles, 0), np.nextafter(middles, np.inf)])
    assert_packed_alike(tab, "fp16", values)


def test_int8_agrees_in_the_few_of_a_million_values_that_float32_rounds_up(tab):
    assert_packed_alike(tab, "int8", np.random.default_rng(0).uniform(0.5, 1, 500_000))


@pytest.mark.parametrize("encoding", ["", "fp16"])
def test_downloaded_weights_decode_alike(tab, encoding):
    weights = np.append(HALVES[np.isfinite(HALVES)] * np.float32(2**-9), [0.5, 0.1, 1e30]).astype(np.float32)
    packing = Packing(Compression(kind=encoding or "none"), {"w": len(weights)}, len(weights) - 2)
    content = as_bytes(packing.encode("w", weights))
    found = tab("decodeVector", content, encoding, len(weights), len(weights) - 2)
    assert found.tobytes() == packing.unpack(content)["w"].tobytes()


def test_a_plain_update_is_reported_under_the_digest_that_the_server_computes(tab):
    setting = Setting(TRAIN)
    update, _ = setting.in_tab(tab, "ada", setting.vectors(np.arange), {})
    report = tab("begin", "ada", setting.sent, update)
    blob = protocol.describe(update["packed"].data)
    assert report["upload"] == {"digest": blob.digest, "size": str(blob.size)}
    assert (report["vectors"], report["scalars"]) == (["delta", "sent/c", "sent/n"], update["scalars"])
    assert report["content"].tobytes() == update["packed"].tobytes()


def assert_distributed(draws, points, chances):
    """A true sample strays this far with a chance of 1e-9 (Dvoretzky, Kiefer and Wolfowitz)."""
    found = np.searchsorted(np.sort(draws), points, side="right") / len(draws)
    assert np.abs(found - chances).max() < math.sqrt(math.log(2e9) / (2 * len(draws)))


def assert_standard_normal(draws):
    points = np.linspace(-4, 4, 81)
    assert_distributed(draws, points, [math.erfc(-x / math.sqrt(2)) / 2 for x in points])
    for terms, mean, variance in (draws**2, 1, 2), (draws**4, 3, 96), (draws[1:] * draws[:-1], 0, 1):
        assert abs(terms.mean() - mean) < 7 * math.sqrt(variance / len(draws))


@pytest.mark.parametrize("shares", [None, Shares(2.0**-16, 2)], ids=["local", "distributed"])
def test_noise_is_gaussian_around_the_clipped_update_and_never_repeats(tab, shares):
    setting = Setting(replace(TRAIN, clipping=Clipping(100, noise=0.25), shares=shares), 100_000)
    vectors = setting.vectors(np.ones)
    first, second = (setting.in_tab(tab, "ada", vectors, {})[0]["packed"].view(np.float32) for _ in range(2))
    assert_standard_normal((first.astype(float) - 100 / math.sqrt(len(first))) / 0.25)
    assert_standard_normal((first.astype(float) - second) / (0.25 * math.sqrt(2)))
    assert not shares or not (first % shares.grid).any()


@pytest.mark.parametrize("shares", [None, Shares(2.0**-10, 2)], ids=["local", "distributed"])
def test_the_report_of_clipping_has_its_own_noise(tab, shares):
    setting = Setting(replace(TRAIN, clipping=Clipping(1, True, 0.1, 3), shares=shares), 1)
    updates = [setting.in_tab(tab, "ada", setting.vectors(np.ones), {})[0] for _ in range(300)]
    assert 2 < np.std([update["scalars"]["unclipped"] for update in updates]) < 4


@pytest.mark.parametrize("deviation", [0.6, 2.0, 16.5])
def test_the_discrete_gaussian_has_its_exact_chances(tab, deviation):
    points = np.arange(-200, 201)
    weights = np.exp(-(points**2) / (2 * deviation**2))
    assert_distributed(tab("discrete", deviation, 200_000), points, np.cumsum(weights) / weights.sum())


def test_private_moments_get_noise_for_their_number(tab):
    setting = Setting(replace(TRAIN, kind="measure", moments=NoisyMoments((0,), (1,), False, 0.5)))
    report = tab("beginMeasured", "ada", setting.sent, np.full(40_000, 30.0))
    assert_standard_normal((np.array(report["statistics"]) - 30) / (0.5 * 200))


@pytest.mark.parametrize("epsilon", [0.01, 0.5, 3, 8, 100])
def test_delta_follows_the_formula_for_a_gaussian_mechanism(tab, epsilon):
    for deviations in -1, 0.3, 1.99, 2.01, 4, 7:
        mu = math.sqrt(deviations**2 + 2 * epsilon) - deviations
        near, far = (math.erfc((epsilon / mu + sign * mu / 2) / math.sqrt(2)) / 2 for sign in (-1, 1))
        expected = near - math.exp(epsilon) * far
        assert tab("gaussianDelta", mu**2, epsilon) == pytest.approx(expected, rel=1e-8, abs=0)


@pytest.mark.exhaustive  # the accountant is slow to import
@pytest.mark.parametrize("clipping", [Clipping(1, noise=9), Clipping(0.5, True, 20, 15), Clipping(1)])
@pytest.mark.parametrize("epsilon", [0.5, 2, 8])
def test_a_tab_stops_at_the_round_at_which_the_accountant_does(tab, clipping, epsilon):
    tasks = [replace(TRAIN, round=number // 2, clipping=clipping) for number in range(2, 2000)]
    run = RunRecord(key="", server="", job={}, terms="", first_seen=0, changed=0)
    demands, accepted = Demands(epsilon, local_noise=True), 0
    with pytest.raises(Declined):
        for task in tasks:
            demands.check_task(task, Job(), run)
            accepted += 1
    options = {"maxEpsilon": epsilon, "localNoise": True}
    assert tab("accepts", options, encode_job(Job()), [*map(protocol.encode_task, tasks)]) == accepted


@pytest.mark.parametrize("tolerances", [(1 / 3, 0.05), (0, 0), (0.1, 0.3), (0.45, 0.4), (0.6, 0.5)])
def test_the_neighbour_graph_is_the_same(tab, tolerances):
    for size in 2, 3, 10, 64, 65, 100, 301, *[10_000] * (sum(tolerances) < 0.5):
        graph = design(size, *tolerances)
        expected = vars(graph) | {"neighbours": sorted(graph.neighbours(1))}
        assert tab("graph", size, *tolerances, 1) == expected


class PythonDevice:
    def __init__(self, content, narrow):
        self._masker, self._content, self._narrow = Masker(MASKING, 2), content.copy(), narrow
        self.keys = self._masker.keys

    def answer(self, prompt, total_weight):
        if prompt.phase == Phase.VECTOR:
            self._masker.mask(prompt, self._content, self._narrow)
            return self._content
        return (self._masker.share if prompt.phase == Phase.SHARES else self._masker.reveal)(prompt)


class TabDevice:
    def __init__(self, tab, client, opening):
        self._tab, self._client, self.keys = tab, client, opening["keys"].tobytes()

    def answer(self, prompt, total_weight):
        if prompt.phase == Phase.UNMASKING:  # its report is accepted, and it asks for the next prompt
            assert self._tab("next", self._client) == {"phase": pb.PHASE_VECTOR}
        assert self._tab("next", self._client)["items"] == {}  # while it waits, it repeats no items
        call = self._tab("next", self._client, vars(prompt) | {"totalWeight": total_weight})
        if prompt.phase == Phase.VECTOR:
            assert "scalars" not in call and "statistics" not in call
            return call["content"]
        assert call["phase"] == prompt.phase
        return {int(seat): item.tobytes() for seat, item in call["items"].items()}


def assert_summed(tab, setting, updates, openings, gone):
    """The clients with `openings` are tabs. Each that is `gone` answers nothing from that phase on."""
    encoding, weight = encoding_for(setting.task, setting.packing), sum(u.scale for u in updates.values())
    contents = {c: encoding.encode(u, encoding.step(len(updates), weight)) for c, u in updates.items()}
    devices = {c: PythonDevice(content, encoding.narrow) for c, content in contents.items()}
    devices |= {client: TabDevice(tab, client, opening) for client, opening in openings.items()}
    keys = {client: device.keys for client, device in devices.items()}
    unmasker = Unmasker(keys, MASKING, dict.fromkeys(keys, 2), encoding.narrow, encoding.nbytes)
    for phase in Phase.SHARES, Phase.VECTOR, Phase.UNMASKING:
        prompts = unmasker.prompts()
        for client in sorted(
            prompts, key=lambda client: client not in openings
        ):  # so that tabs' shares count
            if gone.get(client) == phase:
                unmasker.lose(client)
            elif phase == Phase.VECTOR:
                masked = devices[client].answer(prompts[client], weight)
                assert np.mean(masked == contents[client]) < 0.1
                unmasker.add(client, masked)
            else:
                assert unmasker.take(client, devices[client].answer(prompts[client], weight))
        if phase != Phase.UNMASKING:
            unmasker.advance()
    total, cut = unmasker.finish(), 4 * encoding.narrow
    counted = [content for client, content in contents.items() if gone.get(client, 3) > Phase.VECTOR]
    for part, kind in (slice(cut), "<i4"), (slice(cut, None), "<i8"):
        np.testing.assert_equal(total[part].view(kind), sum(content[part].view(kind) for content in counted))
    return unmasker.graph


@pytest.mark.parametrize(
    "size, keys",
    [
        (12, {}),
        (12, {"weighted": False}),
        (12, {"clipping": Clipping(2, adaptive=True)}),
        (12, {"clipping": Clipping(2, adaptive=True), "shares": Shares(2.0**-20, 8)}),
        pytest.param(80, {}, marks=pytest.mark.exhaustive),
    ],
)
def test_tabs_and_python_devices_are_summed_exactly_despite_dropouts(tab, size, keys):
    setting, rng = Setting(replace(TRAIN, masking=MASKING, **keys)), np.random.default_rng(1)
    updates, openings = {}, {}
    for at, client in enumerate(map(str, range(size))):
        vectors = setting.vectors(lambda n, at=at: rng.normal(size=n) / (1 + 3 * at))
        updates[client] = setting.in_python(client, vectors, {}, 10 + at)[0]
        if at < 6:
            update = setting.in_tab(tab, client, vectors, {}, 10 + at)[0]
            opening = openings[client] = tab("begin", client, setting.sent, update)
            assert int(opening["examples"]) == (0 if "clipping" in keys else 10 + at)
            assert int(opening["minCohort"]) == (8 if "shares" in keys else 2)
    gone = {"0": Phase.SHARES, "1": Phase.VECTOR, "6": Phase.VECTOR, "7": Phase.UNMASKING}
    graph = assert_summed(tab, setting, updates, openings, gone)
    assert (graph.degree < size - 1) == (size > 64)
    assert tab("next", "2") == {"end": "sent"}


def test_scores_are_summed_exactly(tab):
    setting = Setting(replace(TRAIN, kind="evaluate", masking=MASKING, wanted=Wanted(wholes=2, reals=5)))
    updates, openings = {}, {}
    for at, client in enumerate("abcd", 1):
        scalars = {"examples": at, "loss": at / 7, "correct": 0, "labels": 2 * at}
        statistics = [0, 2**40 + at, -at / 3, 1e90 * at, -1e-58 * at, 2.0**-193 * at, 5e-324]
        updates[client] = Update((client,), scalars, statistics=np.array(statistics))
        if at < 4:
            update = {"scalars": scalars, "packed": b"", "statistics": statistics}
            openings[client] = tab("begin", client, setting.sent, update)
            assert openings[client]["examples"] == "0"
    assert_summed(tab, setting, updates, openings, {"a": Phase.VECTOR})


def test_the_features_fractions_are_summed_exactly(tab):
    setting = Setting(replace(TRAIN, kind="measure", masking=MASKING, wanted=Wanted(wholes=1, reals=4)))
    updates, openings = {}, {}
    for at, client in enumerate("abcd", 1):
        sums = [
            Fraction(at),
            Fraction(10**40 + at, 7),
            Fraction(-at, 3),
            *(Fraction(n, 2**193) for n in (at, -at)),
        ]
        updates[client] = Update((client,), {}, statistics=np.array(sums))
        if at < 4:
            given = [(str(x.numerator), str(x.denominator)) for x in sums]
            openings[client] = tab("beginMeasured", client, setting.sent, given)
    assert_summed(tab, setting, updates, openings, {})


def logits(*shape):
    """Coarse, so that they tie, and some so large that a probability rounds to 1."""
    return lambda rng: np.round(rng.normal(size=shape) * rng.choice([1, 3, 60], shape), 1).astype(np.float32)


def labels(count, *shape):
    return lambda rng: rng.choice([IGNORED, *range(count)], shape)


def quantities(*shape):
    return lambda rng: rng.random(shape, np.float32)


def times(rng):
    return np.stack([10 ** rng.uniform(-4, 7, 60), rng.random(60)], 1).astype(np.float32)


OF_CLASSES = ("surprise", "outcomes", "confusion", "ranks", "histogram")
IN_UNITS = {"target_mean": (5.0, -2.0), "target_std": (3.0, 0.1)}


@pytest.mark.parametrize(
    "kind, count, axis, scores, targets, names, schema",
    [
        ("classes", 5, 1, logits(60, 5), labels(5, 60), OF_CLASSES, {}),
        ("classes", 150, 1, logits(20, 150), labels(150, 20), OF_CLASSES, {}),
        ("classes", 2, 1, logits(60, 2), labels(2, 60), OF_CLASSES, {}),
        ("classes", 2, None, logits(60, 1), quantities(60), OF_CLASSES, {}),
        ("classes", 3, 1, logits(4, 3, 5, 2), labels(3, 4, 5, 2), OF_CLASSES, {}),
        ("classes", 3, 2, logits(4, 6, 3), labels(3, 4, 6), OF_CLASSES, {}),
        ("labels", 4, 1, logits(9, 4, 3), quantities(9, 4, 3), ("histogram", "outcomes"), {}),
        ("values", 2, 1, logits(60, 2), quantities(60, 2), ("errors", "spread"), IN_UNITS),
        ("values", 1, None, logits(60), quantities(60), ("spread", "errors"), {}),
        ("risk", 1, None, logits(60, 1), times, ("survival",), {}),
        ("tokens", 9, None, quantities(8), lambda _: np.array([[1, IGNORED, 2, 3]] * 4), ("surprise",), {}),
    ],
)
def test_a_tally_has_the_same_statistics(tab, kind, count, axis, scores, targets, names, schema):
    what, rng, fed = Prediction(kind, count, "", "", "", axis), np.random.default_rng(2), []
    wanted, batches = Wanted(names, 1000, (b"a", b"b")), [(scores(rng), targets(rng)) for _ in range(3)]
    formulas = (
        lambda *given: fed.append(as_fed(*given)) or len(fed),
        lambda *_: np.nan if len(fed) == 1 else 0.5,
    )
    expected = Tally(what, wanted, formulas)
    for batch in batches:
        expected.add(*batch, Schema(**schema))

    given = [[{"values": array, "shape": array.shape} for array in batch] for batch in batches]
    task = protocol.encode_task(replace(TRAIN, wanted=wanted))
    found, wholes = tab("tally", msgspec.to_builtins(what), task, given, schema), Layout(what, wanted).wholes
    np.testing.assert_equal(found["vector"][:wholes], expected.vector[:wholes])
    np.testing.assert_allclose(found["vector"][wholes:], expected.vector[wholes:], rtol=1e-12)
    for own, theirs in zip(chain(*found["fed"]), chain(*fed), strict=True):
        values = own["values"].view(bool) if theirs.dtype == bool else own["values"]
        np.testing.assert_array_equal(values.reshape(own["shape"]), theirs, strict=True)
