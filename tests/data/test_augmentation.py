"""`data.augment`, against torchvision's stored results, SciPy, and statements of each transform."""

import hashlib
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from scipy import ndimage, stats

import fedort
from fedort import InputError
from fedort.core.randomness import permutation
from fedort.core.signature import Field
from fedort.data.augmentation.augmenter import augmented
from fedort.data.loading import load
from tests.support import federation
from tests.support.commands import PATIENCE
from tests.support.data import classifier, inferred
from tests.support.federation import assert_same_weights, untimed

TORCHVISION = dict(np.load(Path(__file__).parents[1] / "references" / "torchvision_results.npz"))
PICTURE = TORCHVISION["picture"]
NORMALIZE = {"mean": [0.5, 0.4, 0.3], "std": [0.2, 0.25, 0.5]}
MEAN, STD = (np.reshape(values, (3, 1, 1)) for values in NORMALIZE.values())
EVERY_KIND = [{"kind": "crop", "padding": 1}, "flip", "rotation", "cutout", "noise"]
IN_A_RUN = {"data.augment": EVERY_KIND, "data.image_size": [2, 3], "data.standardize": True}
IN_A_RUN |= {"data.holdout": 0.25, "data.clients": 3}


def augment(example, entries, count=1, signature=None, seed=0, steps=1, **keys):
    """Copies of one raw example, as training would see them."""
    signature = signature or classifier(*example.shape)
    source = np.stack([example] * count), np.zeros(count, int)
    data = load(source, signature, schema=inferred(signature, source, augment=entries, **keys))
    data.arrays["x"].flags.writeable = False
    batches = list(augmented([data] * steps, data.schema, signature, seed))
    for batch in batches:
        x = batch.arrays["x"]
        assert (x.shape, x.dtype, x.flags.c_contiguous) == (source[0].shape, signature[0].dtype, True)
        assert batch.arrays["target"] is data.arrays["target"]
    return np.concatenate([batch.arrays["x"] for batch in batches])


def in_layout(layout, entries, count=1):
    """Augment the picture in some layout, and give the results channels-first."""
    if layout == "channels-first":
        return augment(PICTURE, entries, count, **NORMALIZE)
    if layout == "channels-last":
        return augment(PICTURE.transpose(1, 2, 0), entries, count, **NORMALIZE).transpose(0, 3, 1, 2)
    if layout == "2-D":
        planes = zip(PICTURE, *NORMALIZE.values(), strict=True)
        return np.stack([augment(x, entries, count, mean=mean, std=std) for x, mean, std in planes], axis=1)
    if layout == "free":
        return augment(PICTURE, entries, count, classifier(3, None, None), **NORMALIZE)
    each = {key: np.repeat(values, 6 * 9) for key, values in NORMALIZE.items()}
    return augment(PICTURE.ravel(), entries, count, image_size=[6, 9], **each).reshape(-1, 3, 6, 9)


layouts = pytest.mark.parametrize("layout", ["channels-first", "channels-last", "2-D", "free", "flat"])


def tally(results, options):
    """How often each option came. Every result must be one of them."""
    distances = np.abs(results[:, None] - np.asarray(options)).reshape(len(results), len(options), -1).max(2)
    assert distances.min(1).max() < 1e-5
    return np.bincount(distances.argmin(1), minlength=len(options))


@layouts
@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric"])
def test_crop_gives_each_of_torchvision_s_crops_equally_often(layout, mode):
    counts = tally(
        in_layout(layout, {"kind": "crop", "padding": 2, "padding_mode": mode}, 500), TORCHVISION[mode]
    )
    assert len(counts) == 25 and counts.all() and stats.chisquare(counts).pvalue > 0.001


@layouts
@pytest.mark.parametrize(
    ("entry", "direction", "p"),
    [("flip", "horizontal", 0.5), ({"kind": "flip", "direction": "vertical", "p": 0.2}, "vertical", 0.2)],
)
def test_flip_is_torchvision_s(layout, entry, direction, p):
    flipped, _ = tally(in_layout(layout, entry, 500), [*TORCHVISION[direction], (PICTURE - MEAN) / STD])
    assert stats.binomtest(flipped, 500, p).pvalue > 0.001


@layouts
@pytest.mark.parametrize("interpolation", ["nearest", "bilinear"])
@pytest.mark.parametrize("degrees", [-100, 17, 40])
def test_rotation_is_torchvision_s(layout, interpolation, degrees):
    entry = {"kind": "rotation", "degrees": [degrees] * 2, "interpolation": interpolation}
    tally(in_layout(layout, entry, 3), TORCHVISION[f"{interpolation} {degrees}"])


def test_each_example_turns_by_its_own_uniform_angle():
    ramp = np.tile(np.arange(9, dtype=np.float32), (9, 1))
    turned = augment(ramp, {"kind": "rotation", "degrees": 30, "interpolation": "bilinear"}, 300)
    angles = np.degrees(np.arctan2(turned[:, 3, 4] - turned[:, 5, 4], turned[:, 4, 5] - turned[:, 4, 3]))
    assert stats.kstest(angles, stats.uniform(-30, 60).cdf).pvalue > 0.001
    for picture, angle in zip(turned, angles, strict=True):
        expected = ndimage.rotate(ramp, angle, reshape=False, order=1, mode="grid-constant")
        np.testing.assert_allclose(picture, expected, atol=1e-4)


@layouts
@pytest.mark.parametrize(("entry", "size"), [("cutout", 3), ({"kind": "cutout", "size": 4}, 4)])
def test_cutout_zeroes_a_square_about_any_pixel(layout, entry, size):
    options = []
    for top, left in np.ndindex(6, 9):
        top, left = top - size // 2, left - size // 2
        options.append((PICTURE - MEAN) / STD)
        options[-1][:, max(0, top) : top + size, max(0, left) : left + size] = 0
    counts = tally(in_layout(layout, entry, 800), options)
    assert counts.all() and stats.chisquare(counts).pvalue > 0.001


def test_noise_is_gaussian_in_a_picture_s_own_units():
    added = augment(PICTURE, {"kind": "noise", "sigma": 0.3}, 400, **NORMALIZE) * STD + MEAN - PICTURE
    for channel in added.transpose(1, 0, 2, 3):
        assert stats.kstest(channel.ravel(), stats.norm(0, 0.3).cdf).pvalue > 0.001
    assert np.abs(np.corrcoef(added.reshape(400, -1).T) - np.eye(PICTURE.size)).max() < 0.25
    clipped = augment(PICTURE, {"kind": "noise", "sigma": 0.3, "clip": True}, 400, **NORMALIZE) * STD + MEAN
    np.testing.assert_allclose(clipped, (PICTURE + added).clip(0, 1), atol=1e-6)


def test_a_table_s_noise_is_in_standardized_units():
    rows = augment(np.float32([5, 900]), "noise", 2000, mean=[5, 900], std=[0.01, 100])
    for column in rows.T:
        assert stats.kstest(column, stats.norm(0, 0.1).cdf).pvalue > 0.001


def test_a_mean_for_each_column_stays_where_it_is():
    mean, std = np.arange(9) / 9, 1 + np.arange(9)
    flipped = augment(PICTURE[0], {"kind": "flip", "p": 1}, mean=mean, std=std)[0]
    np.testing.assert_allclose(flipped, (PICTURE[0, :, ::-1] - mean) / std, atol=1e-6)


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float64"])
def test_other_number_types_give_the_same_pictures(dtype):
    pixels = (PICTURE * 255).astype(np.uint8)
    entries = ["crop", "flip", {"kind": "rotation", "interpolation": "bilinear"}, "cutout"]
    signature = Field("x", dtype, pixels.shape), classifier()[1]
    np.testing.assert_allclose(augment(pixels, entries, 9, signature), augment(pixels, entries, 9), atol=0.5)


def test_entries_apply_in_order_and_p_leaves_the_rest_alone():
    turn, mirror = {"kind": "rotation", "degrees": [90, 90]}, {"kind": "flip", "p": 1}
    square, never = PICTURE[0, :, :6], {"kind": "noise", "p": 0}
    np.testing.assert_array_equal(augment(square, [turn, never, mirror])[0], np.fliplr(np.rot90(square)))
    np.testing.assert_array_equal(augment(square, [mirror, turn])[0], np.rot90(np.fliplr(square)))
    assert tally(augment(square, turn | {"p": 0.5}, 50), [square, np.rot90(square)]).all()


def test_every_step_and_seed_has_its_own_draws_and_they_never_change():
    entries = [*EVERY_KIND, {"kind": "rotation", "interpolation": "bilinear"}]
    results = np.concatenate([augment(PICTURE, entries, 4, seed=s, steps=3, **NORMALIZE) for s in (0, 1)])
    assert max(Counter(map(bytes, results)).values()) == 1
    # Devices of different releases must draw alike, and a resumed run as it did before.
    assert hashlib.sha256(results.astype("<f4")).hexdigest()[:16] == "f2c2c2d43ad48026"


PHOTO, LABEL = classifier(3, 8, 8)
MASK = Field("mask", "int64", (8, 8), True, 0, 1)


@pytest.mark.parametrize(
    ("entry", "signature", "message"),
    [
        ("flip", classifier(64), r"flip needs a picture, .* takes \(64\); .* set data.image_size"),
        ("cutout", classifier(1, 500), "cutout needs a picture"),
        ("crop", classifier(1, 8, 8, 8), "crop needs a picture"),
        ("flip", classifier(8, 8, 13), "which axis holds the channels.*set data.layout"),
        ("flip", (PHOTO, MASK), r"not the target mask, of shape \(8, 8\)"),
        ("crop", (PHOTO, Field("y", "float32", (3, None, None), True)), "not the target y"),
        ("crop", (PHOTO, Field("y", "float32", (192,), True)), "not the target y"),
        ("rotation", (PHOTO, Field("points", "float32", (17, 2), True)), "not the target points"),
        ("rotation", (PHOTO, Field("depth", "float32", (1, 8, 8)), LABEL), "not the input depth"),
        ({"kind": "crop", "padding": 8}, (PHOTO, LABEL), "make padding less than 8"),
        ({"kind": "cutout", "size": 9}, (PHOTO, LABEL), "make size at most 8"),
        ("noise", (Field("x", "uint8", (3, 8, 8)), LABEL), "noise needs real numbers"),
        ("flip", (Field("ids", "int64", (8, 8), False, 0, 99), LABEL), "holds indices"),
        ({"kind": "noise", "clip": True}, classifier(64), "can only clip pictures"),
        ("flop", (), r"data.augment\[0\]: unknown kind 'flop'; did you mean flip"),
        ({"kind": "flip", "padding": 4}, (), "padding belongs to crop, not to flip"),
        ({"padding": 4}, (), "data.augment.kind is required"),
        ({"kind": "flip", "p": 2}, (), r"data.augment\[0\].p: expected"),
        ({"kind": "rotation", "degrees": -5}, (), "degrees is the most to turn"),
        ({"kind": "rotation", "degrees": []}, (), "degrees is the most to turn"),
    ],
)
def test_what_cannot_be_right_is_refused(entry, signature, message):
    with pytest.raises(InputError, match=message):
        inferred(signature, augment=entry)


def test_what_the_refusals_advise_works():
    inferred((PHOTO, MASK), (np.zeros((1, 3, 8, 8)), np.zeros((1, 8, 8))), augment=["cutout", "noise"])
    bands = np.random.default_rng(0).random((8, 8, 13), np.float32)
    flipped = augment(bands, {"kind": "flip", "p": 1}, layout="channels-last")
    np.testing.assert_array_equal(flipped[0], bands[:, ::-1])
    with pytest.raises(InputError, match="make padding less than 6"):  # which only the data can show
        augment(PICTURE, {"kind": "crop", "padding": 6}, signature=classifier(3, None, None))


def test_a_simulation_and_a_server_refuse_at_start_up(cli, experiment_file, serve, tmp_path):
    cli.simulate(experiment_file, tmp_path / "run", {"data.augment": "flip"}).fails("flip needs a picture")
    with pytest.raises(InputError, match="flip needs a picture"):
        serve({"data.augment": "flip"})


def test_only_training_sees_it(simulate, tmp_path):
    """Always flipping is training on flipped files, and scoring on the files as they are."""
    keys = {"data.image_size": [2, 3], "data.augment": {"kind": "flip", "p": 1}, "data.holdout": 0.25}
    run = simulate(keys)
    for client, (x, y) in federation.client_data().items():
        held = permutation(len(y), 7, "holdout", client)[: round(len(y) / 4)]
        mirrored = x[:, [2, 1, 0, 5, 4, 3]]
        mirrored[held] = x[held]
        federation.save(tmp_path / "mirrored" / f"{client}.npz", (mirrored, y))
    by_hand = simulate(keys | {"data.train": "mirrored", "data.augment": []}, "by-hand")
    assert_same_weights(run.weights(), by_hand.weights())
    assert untimed(run.metrics) == untimed(by_hand.metrics)
    exports = [one.export(one.folder / "model.onnx") for one in (run, by_hand)]
    assert exports[0].read_bytes() == exports[1].read_bytes()


def test_workers_a_resume_and_devices_draw_alike(simulate, serve, cli, tmp_path):
    whole = simulate(IN_A_RUN, "whole", workers=2)
    simulate(IN_A_RUN | {"rounds": 1}, "resumed")
    with pytest.raises(InputError, match=r"cannot resume: data\.augment was"):
        simulate(IN_A_RUN | {"data.augment": "flip"}, "resumed")
    spelled_out = [*EVERY_KIND[:-1], {"kind": "noise", "sigma": 0.1}]
    assert_same_weights(
        simulate(IN_A_RUN | {"data.augment": spelled_out}, "resumed").weights(), whole.weights()
    )

    server = serve(IN_A_RUN | {"rounds": 3, "round.clients": 3})
    with ThreadPoolExecutor() as pool:
        list(
            pool.map(lambda path: fedort.Client(server.address, path).run(), (tmp_path / "clients").iterdir())
        )
    assert_same_weights(server.wait(PATIENCE).weights(), whole.weights(), 1e-6)
    assert "{kind=flip, p=0.5, direction=horizontal}" in " ".join(
        cli("inspect", whole.folder).exits(0).stdout.split()
    )


def test_a_trainer_augments_fit_alone(small_bundle, tmp_path):
    x, y = federation.examples(20, 0)
    keys = {"image_size": [2, 3], "augment": {"kind": "flip", "p": 1}}
    trainer, plain = fedort.Trainer(small_bundle, schema=keys), fedort.Trainer(small_bundle)
    assert trainer.fit((x, y), epochs=2, batch_size=8) == plain.fit(
        (x[:, [2, 1, 0, 5, 4, 3]], y), epochs=2, batch_size=8
    )
    assert trainer.step((x, y)) == plain.step((x, y))
    assert trainer.evaluate((x, y)) == plain.evaluate((x, y))
    record = onnx.load(trainer.export(tmp_path / "model.onnx")).metadata_props[0].value
    assert json.loads(record)["schema"] == {"image_size": [2, 3]}
