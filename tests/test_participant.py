import numpy as np
import pytest

from fedort.config.settings import LocalSettings
from fedort.data.loading import load
from fedort.participant import Participant
from fedort.rounds.messages import Task
from fedort.store.bundle import Bundle
from tests.support.federation import examples


@pytest.mark.parametrize("local", [LocalSettings(momentum=0.9), LocalSettings(optimizer="adamw")])
def test_nothing_of_one_client_reaches_the_next(small_bundle, local):
    bundle = Bundle.open(small_bundle)
    participant, data = Participant(bundle), load(examples(100, 0), bundle.signature)

    def delta(client, round_number=1):
        task = Task("train", round_number, 0, local)
        return participant.work(task, {"weights": bundle.initial_weights()}, client, data, {})[0].vectors[
            "delta"
        ]

    first = delta("ada")
    assert not np.array_equal(delta("bob"), first)  # each client and round has its own shuffle
    assert not np.array_equal(delta("ada", 2), first)
    np.testing.assert_array_equal(delta("ada"), first)
