"""Algorithms that the learner loads by import path, as it would a user's."""

import os
import signal
from pathlib import Path

import numpy as np

import mqrl
from mqrl.algorithms.ppo.trainer import PpoTrainer
from mqrl.learner.intake import Intake


class Recorder(mqrl.Trainer):
    """Keeps [worker, first step, end step] of each segment beside the weights, so both share one fate."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.trained = []

    def update(self, segments, *args, **kwargs):
        self.trained += map(self.span_of, segments)
        return super().update(segments, *args, **kwargs)

    def span_of(self, segment):
        obs = segment["obs.0"].astype(np.int64)
        return [obs[0, 0, 0] << 16 | obs[0, 0, 1], obs[0, :, 2].sum(), obs[-1, :, 2].sum()]

    def learn(self, batch):
        self.descend(-batch.mean(self.evaluate(batch).logp * batch.reward))
        return {}

    def save(self):
        return {**super().save(), "trained": np.array(self.trained, np.int64).reshape(-1, 3)}

    def restore(self, arrays):
        super().restore(arrays)
        self.trained = arrays["trained"].tolist()


class PacedRecorder(Recorder):
    """For copies that are replaced, and so cannot count their collector's steps. A segment's entry does."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        open_entry = Intake._open

        def open_and_label(intake, entry):
            segment = open_entry(intake, entry)
            segment.arrays["end"] = np.array(entry.end)
            return segment

        Intake._open = open_and_label

    def span_of(self, segment):
        valid, obs = segment["valid"], segment["obs.0"][:-1].astype(np.int64)
        assert (np.diff(obs[..., 2], axis=0)[valid[1:]] == 1).all(), "a column is one copy's steps, in order"
        high, low, _ = obs[valid][0]
        return [high << 16 | low, segment["end"] - valid.sum(), segment["end"]]


class TrimsPastTheCheckpoint(Recorder):
    """Breaks the protocol: whatever the learner has read is trimmed at once."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        read = Intake.read

        def read_and_trim(intake, *args, **kwargs):
            found = read(intake, *args, **kwargs)
            intake.lease.trim(intake.ledger.cursor)
            return found

        Intake.read = read_and_trim


class SavesAStaleCursor(Recorder):
    """Breaks the protocol: every checkpoint has its own weights, and the first one's place in the log."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        save, first = Intake.save, []

        def save_the_first_again(intake):
            first.append(first[0] if first else save(intake))
            return first[0]

        Intake.save = save_the_first_again


class DyingPpo(PpoTrainer):
    """Notes each update in the file DIARY, and gets SIGKILL the first time that it makes one of KILL_AT."""

    def update(self, segments, updates, *args, **kwargs):
        charts = super().update(segments, updates, *args, **kwargs)
        diary = Path(os.environ["DIARY"])
        is_new = all(line.split()[1] != str(updates) for line in diary.read_text().splitlines())
        with diary.open("a") as file:
            print(os.getpid(), updates, file=file)
        if is_new and str(updates) in os.environ["KILL_AT"].split():
            os.kill(os.getpid(), signal.SIGKILL)
        return charts
