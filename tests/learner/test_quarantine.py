import msgpack
import numpy as np
import pytest

from mqrl.broker.view import quarantined
from tests.support.rig import BATCH, SEGMENT


def changed(name, change):
    def make(sender):
        arrays = sender.arrays()
        return sender.payload({**arrays, name: change(arrays[name])})

    return make


BAD = {
    "cut short": lambda sender: sender.payload()[:-9],
    "not msgpack": lambda _: b"",
    "not float32[4, 2]": changed("reward", lambda reward: reward[:3]),
    "the observation has a NaN": changed("obs.0", lambda obs: obs + np.nan),
    "'reward' has a NaN or infinite": changed("reward", lambda reward: reward * np.inf),
    "outside the action space": changed("choice", lambda choice: choice + 2),
    "4 steps where its entry says 8": lambda sender: sender.payload(sender.arrays(2)),
    "over the limit": changed("info", lambda _: np.zeros(10**7, np.uint8)),
    "impossible total": changed("episodes", lambda _: np.full((2, 2), 1.7e308)),
    "format 2": lambda sender: sender.payload().replace(b"format\x01", b"format\x02"),
    "too large": lambda _: b"\x85" + msgpack.packb("format") + b"\x91" * 100_000,
}


def test_bad_segments_are_quarantined_with_reason_and_sender_and_the_run_goes_on(new_rig):
    rig = new_rig()
    learner, good, bad = rig.learner(), rig.sender(), rig.sender()
    for count, (reason, make) in enumerate(BAD.items(), 1):
        bad.push(0, make(bad))
        quarantine = rig.wait_for(quarantined=count * SEGMENT)["quarantine"]
        assert (quarantine["entries"], quarantine["last"]["sender"]) == (count, bad.id)
        assert reason in quarantine["last"]["reason"]
    good.train(1)
    rig.wait_for(consumed=BATCH, queued=0, dropped=0, lost=0)
    assert len(learner.trainer.tags) == 2


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda _: {b"anything": b"\xff"}, "did not come through the push script"),
        (lambda fields: fields | {b"seq": b"2", b"end": b"16"}, "did not come through the push script"),
        (lambda fields: fields | {b"sender": b"\xff" * 10_000}, "did not come through the push script"),
        (lambda fields: fields | {b"size": b"-1", b"n": b"nan", b"at": b"1e999"}, "did not come through"),
        (lambda fields: fields, "repeats a sequence number"),
    ],
)
def test_an_entry_that_bypassed_the_push_script_counts_no_steps(new_rig, change, reason):
    rig = new_rig()
    learner, sender = rig.learner(), rig.sender()
    sender.send()
    fields = change(rig.log()[0][1])
    rig.broker.command(
        "XADD", rig.broker.keys["stream"], "*", *(x for field in fields.items() for x in field)
    )
    sender.send()
    status = rig.wait_for(produced=BATCH, consumed=BATCH)
    assert reason in status["quarantine"]["last"]["reason"]
    assert status["queue"] == {"segments": 0, "bytes": 0}
    assert learner.trainer.tags == [1, 2]


def test_a_flood_of_bad_entries_takes_bounded_space(new_rig):
    rig = new_rig({"queue.max_mb": 0.1})
    rig.learner()
    for n in range(250):
        rig.broker.command("XADD", rig.broker.keys["stream"], "*", "sender", n, "data", bytes(20_000))
    rig.wait(lambda status: status["quarantine"]["entries"] == 250 and len(rig.log()) < 3)
    assert [note["sender"] for note in quarantined(rig.broker, 1000)] == list(map(str, range(249, 149, -1)))
    assert rig.broker.command("MEMORY", "USAGE", rig.broker.keys["dead"], "SAMPLES", 0) < 150_000
    rig.sender().train(1)
