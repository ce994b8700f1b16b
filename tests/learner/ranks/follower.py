"""`python -m tests.learner.ranks.follower FOLDER RANK SIZE`: a real follower, which also says what it saw."""

import dataclasses
import sys
from pathlib import Path

import torch.distributed as dist

from mqrl.learner.ranks.calls import follow
from mqrl.learner.ranks.group import TorchGroup
from mqrl.training.replay.shards import Shard


def join(folder, rank, size):
    return TorchGroup(dist.FileStore(str(Path(folder) / "store"), size), rank, size, one_host=True)


def main(folder, rank, size):
    group, samples, trainers = join(folder, rank, size), [], []
    sample, receive = Shard.sample, group.receive

    def sample_and_note(*arguments):
        samples.append(sample(*arguments))
        return samples[-1]

    def answer_tests(source):
        while (message := receive(source)) == ["report"]:
            group.send(0, trainers[0].save(), [dataclasses.asdict(found) for found in samples])
            samples.clear()
        return message

    def make_and_note(*arguments):
        trainers[:] = [make_rank_trainer(*arguments)]
        return trainers[0]

    module = sys.modules[follow.__module__]
    make_rank_trainer, module.make_rank_trainer = module.make_rank_trainer, make_and_note
    Shard.sample, group.receive = sample_and_note, answer_tests
    follow(group)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
