"""A run in this process: the real learner loop in a thread, and senders of numbered segments."""

import contextlib
import itertools
import re
import secrets
import threading
import time
from dataclasses import replace
from functools import cache

import numpy as np

from mqrl.broker.connection import Broker
from mqrl.broker.queue import Credit, Producer
from mqrl.broker.registry import Member
from mqrl.broker.versions import current_version
from mqrl.collector import loop as collector
from mqrl.envs.make import make_batch
from mqrl.errors import Unavailable
from mqrl.evaluator import loop as evaluator
from mqrl.learner import loop as learner
from mqrl.run.actors import make_trainer
from mqrl.run.configure import load_config
from mqrl.run.record import Record, write_record
from mqrl.run.reports.status import read_status
from mqrl.run.retry import Retrier, Stopped
from mqrl.run.stored.checkpoints import newest_state
from mqrl.run.stored.versions import fetch_part
from mqrl.run.worker import Heartbeat, Job
from mqrl.store import open_store
from mqrl.store.layout import RunStore, put_segment
from mqrl.training.interface import Trainable
from mqrl.wire.segment import Segment, encode
from mqrl.wire.tensors import load_tensors
from tests.support.parts import step_rows, trainer_for
from tests.support.servers import wait_until

SEGMENT = 8  # steps
BATCH = 16
OFTEN = {"checkpoint.every_s": 0.01}
DQN = {
    "algo.name": "dqn",
    "algo.replay_steps": 1000,
    "algo.warmup_steps": BATCH,
    "algo.minibatch_size": 8,
    "algo.samples_per_step": 1,
}

_SETTINGS = {
    "collector.envs": 2,
    "collector.segment_steps": 4,
    "collector.vector": "python",
    "algo.batch_steps": BATCH,
    "network.hidden": [4],
    "learner.device": "cpu",
    "checkpoint.every_s": 1e6,
}
_FATES = ("consumed", "dropped", "quarantined", "queued", "lost")


@cache
def _cartpole():
    config = load_config("CartPole-v1", _SETTINGS)
    with contextlib.closing(make_batch(config, 2)) as envs:
        envs.reset(0)
        return envs.spec, trainer_for(config, envs.spec).weights()["acting"]


class Recorder(Trainable):
    """A trainer that keeps the tags and counts the steps it gets. After update N its policy picks N % 2."""

    def __init__(self):
        self.tags, self.steps, self.updates = [], 0, 0
        self.bias = 100.0
        self.before_update = lambda: None

    def update(self, segments, updates, steps):
        self.before_update()
        self.tags += [int(segment["reward"][0, 0]) for segment in segments]
        self.steps += sum(segment["reward"].size for segment in segments)  # a real collector's may be short
        self.updates = updates + 1
        return {}

    def weights(self):
        bias = np.roll(np.float32([self.bias, 0]), self.updates)
        return {
            "acting": {**_cartpole()[1], "policy.bias": bias},
            "rest": {"updates": np.array([self.updates])},
        }

    def weights_later(self):
        return None

    def load_weights(self, arrays):
        self.updates = int(arrays["updates"][0])

    def save(self):
        return {"tags": np.array(self.tags, np.int64), "counts": np.array([self.steps, self.updates])}

    def restore(self, arrays):
        self.tags, (self.steps, self.updates) = arrays["tags"].tolist(), arrays["counts"].tolist()


def up_to(last, first=1):
    return list(range(first, last + 1))


def remembered(trainer):
    """The tags of the whole segments in a replay, oldest first."""
    replay = trainer.replay
    rewards = replay._columns["reward"][step_rows(replay)].tolist()
    return [int(tag) for tag, steps in itertools.groupby(rewards) if len(list(steps)) == SEGMENT]


class Killed(BaseException):
    pass


class Tap:
    """Stands between one worker and a service. It can freeze the worker there, or kill it."""

    def __init__(self, service, worker):
        self._service, self._worker = service, worker

    def __getattr__(self, name):
        value = getattr(self._service, name)
        if not callable(value):
            return value

        def call(*args):
            self._worker.on_call(name, *args)
            self._worker.awake.wait()
            if self._worker.killed:
                # These threads end quietly with their loop.
                aside = threading.current_thread().name in ("heartbeat", "exporter")
                raise Unavailable() if aside else Killed()
            result = value(*args)
            self._worker.after_call(name, *args)
            return result

        return call


class Worker:
    """A role's loop in a thread."""

    def __init__(self, rig, url):
        self.id, self.retrier = secrets.token_hex(6), Retrier()
        self.outcome = self.error = None
        self.killed, self.awake = False, threading.Event()
        self.on_call = self.after_call = lambda *_: None
        self.awake.set()
        objects = RunStore(Tap(rig.objects.store, self), rig.objects.run)
        self.job = Job(self.id, objects, rig.record, Tap(rig.connect(url), self), self.retrier, lambda: None)

    def start(self, loop):
        def main():
            try:
                self.outcome = loop(self.job)
            except (Killed, Stopped):
                pass
            except Exception as error:
                self.error = error

        self.thread = threading.Thread(target=main, daemon=True)
        self.thread.start()

    def freeze_at_puts(self, *patterns):
        """At the last of several uploads, whose keys match these in turn."""
        waiting = list(patterns)

        def on_call(name, *args):
            if waiting and name == "put" and re.search(waiting[0], args[0]):
                del waiting[0]
                if not waiting:
                    self.awake.clear()

        self.on_call = on_call

    def join(self):
        wait_until(lambda: not self.thread.is_alive(), what="a worker's end")
        error, self.error = self.error, None
        if error:
            raise error
        return self.outcome

    def stop(self):
        self.retrier.stop()
        return self.join()

    def kill(self):
        """As SIGKILL does: nothing more reaches Redis or the store."""
        self.killed = True
        self.retrier.abandon()
        self.awake.set()
        self.join()


class Sender:
    """A collector that the test moves by hand. Each segment's rewards are a tag of its own."""

    def __init__(self, rig, url):
        self.rig, self.id = rig, secrets.token_hex(6)
        self.member = Member(rig.connect(url), self.id, lowest_slot=0)
        self.producer = Producer(self.member, rig.record.revision)
        self.clock = 0
        self.beat()

    def beat(self):
        self.member.beat({"role": "collector"})

    def claim(self, held=-1, uses=0, ttl_s=600, needed=0):
        return self.producer.claim(SEGMENT, ttl_s, held, uses, needed)

    def credit(self):
        def granted():
            self.rig.raise_errors()
            return answer if isinstance(answer := self.claim(), Credit) else None

        return wait_until(granted, what="a credit")

    def arrays(self, rows=4):
        layout = self.rig.record.schema.layout(rows)
        arrays = {name: np.zeros(shape, dtype) for name, (shape, dtype) in layout.items()}
        arrays["valid"][:], arrays["reward"][:] = True, next(self.rig.tags)
        arrays["stream"][:], self.clock = (int(self.id, 16), self.clock), self.clock + rows
        return arrays

    def payload(self, arrays=None):
        return encode(Segment(0, self.member.slot, arrays or self.arrays()))

    def push(self, update, payload=None, steps=SEGMENT, ref=None):
        payload = self.payload() if payload is None else payload
        wait_until(lambda: self.producer.push(payload, steps, update, ref) == "accepted", what="a push")

    def upload(self):
        """A payload, and the name under which the store has it."""
        payload = self.payload()
        return payload, put_segment(
            self.rig.objects, self.id, self.producer.next_seq, payload, int(time.time())
        )

    def send(self, segments=1):
        for _ in range(segments):
            self.push(self.credit().version.update)

    def train(self, updates):
        """A batch at a time, so that nothing lags."""
        for _ in range(updates):
            before = self.rig.status()["updates"]
            self.send(BATCH // SEGMENT)
            self.rig.wait_for(updates=before + 1)

    def train_and_save(self, updates):
        """With OFTEN, each update gets a checkpoint of its own."""
        for _ in range(updates):
            self.train(1)
            self.rig.wait(lambda status: self.rig.saved().get("updates") == status["updates"])


class _NoWatchdog:
    """The real one would end the test process."""

    def watching(self, **_):
        return contextlib.nullcontext()

    def progress(self):
        pass


class Rig:
    def __init__(self, url, folder, settings, monkeypatch):
        self.url, self.tags = url, itertools.count(1)
        self.objects = RunStore(open_store(folder), "rig")
        self.record = Record.first(load_config("CartPole-v1", _SETTINGS | settings), _cartpole()[0])
        write_record(self.objects, self.record)
        self.published = []  # (number, update), each time that a learner moved the version key
        self._workers, self._brokers, self._trainers = [], [], {}
        self.broker = self.connect()
        # However loaded the machine is, nobody is taken for dead unless the test says so.
        monkeypatch.setattr("mqrl.broker.lease.LEASE_S", 600)
        monkeypatch.setattr("mqrl.broker.registry.WORKER_TTL_S", 600)
        monkeypatch.setattr(learner, "make_trainer", self._make_trainer)
        monkeypatch.setattr(evaluator, "Watchdog", lambda *_: _NoWatchdog())

    def connect(self, url=None):
        self._brokers.append(Broker(url or self.url, self.objects.run, self.record.id, timeout_s=2))
        return self._brokers[-1]

    def revise(self, settings=None):
        config = load_config("CartPole-v1", settings, self.record.config) if settings else self.record.config
        self.record = replace(self.record, revision=self.record.revision + 1, config=config)
        write_record(self.objects, self.record)

    def learner(self, trainer=None, url=None, on_call=None):
        worker = self._worker(url)
        if trainer is None and not self.record.spec.agents:  # several agents' trainer needs its job's store
            trainer = make_trainer(self.record) if self.record.config.replay else Recorder()
        worker.trainer = trainer
        worker.on_call = on_call or worker.on_call

        def note_version(*call):
            if call[:2] == ("script", "report") and (version := call[4 + call[3] :]):
                self.published.append((version[0], version[2]))

        def loop(job):
            self._trainers[threading.get_ident()] = worker.trainer
            return learner.run(job)

        worker.after_call = note_version
        worker.start(loop)
        return worker

    def collector(self, url=None, on_step=lambda: None):
        """The real one, on CartPole."""

        def loop(job):
            with Heartbeat(job, "collector", lowest_slot=0) as heartbeat:
                envs = make_batch(job.config, job.config.collector.envs, heartbeat.member.slot)
                step = envs.step
                envs.step = lambda action: on_step() or step(action)
                with contextlib.closing(envs):
                    return collector.Collector(job, heartbeat, envs, _NoWatchdog()).collect()

        worker = self._worker(url)
        worker.start(loop)
        return worker

    def evaluator(self, url=None):
        worker = self._worker(url)
        worker.start(evaluator.run)
        return worker

    def sender(self, url=None):
        return Sender(self, url)

    def status(self):
        self.raise_errors()
        status = read_status(self.objects, self.record, self.broker)
        steps = status["steps"]
        assert min(steps.values()) >= 0
        assert steps["produced"] == sum(steps[fate] for fate in _FATES)
        return status

    def wait(self, condition):
        seen = []

        def met():
            with contextlib.suppress(Unavailable):
                seen[:] = [self.status()]
                return condition(seen[0]) and seen[0]

        try:
            return wait_until(met)
        except TimeoutError:
            raise AssertionError(f"The status stayed at {seen}") from None

    def wait_for(self, **values):
        """Until these fields of the status, or of its `steps`, have these values."""
        return self.wait(lambda status: values.items() <= (status | status["steps"]).items())

    def wait_for_worker(self, worker, field, text):
        self.wait(lambda s: any(w["id"] == worker.id and text in (w[field] or "") for w in s["workers"]))

    def wait_for_trim(self):
        self.wait(lambda _: not self.log())

    def version(self):
        return current_version(self.broker)

    def fetch(self, version, part):
        return load_tensors(fetch_part(self.broker, self.objects, version, part))

    def log(self):
        return self.broker.command("XRANGE", self.broker.keys["stream"], "-", "+")

    def saved(self):
        """The summary in the newest checkpoint."""
        return (newest_state(self.objects) or {}).get("summary", {})

    def file(self, bundle, part):
        return self.objects.store.path / self.objects.key(bundle, part)

    def damage(self, bundle, part):
        file = self.file(bundle, part)
        file.write_bytes(file.read_bytes()[:-1])

    def expire_lease(self):
        self.broker.command("HSET", self.broker.keys["state"], "until", 0)

    def replace(self, dying, trainer=None):
        dying.kill()
        self.expire_lease()
        return self.learner(trainer)

    def take_over(self, dying):
        """Replaces a learner, and waits until the new one has recovered and leads."""
        opened = threading.Event()
        dying.kill()
        self.expire_lease()
        worker = self.learner(on_call=lambda *call: call[:2] == ("script", "idle_state") and opened.set())
        wait_until(lambda: self.raise_errors() or opened.is_set(), what="a learner with nothing left to read")
        return worker

    def raise_errors(self):
        for worker in self._workers:
            if worker.error:
                worker.join()

    def close(self):
        with contextlib.ExitStack() as stack:
            for broker in self._brokers:
                stack.callback(broker.close)
            for worker in self._workers:
                stack.callback(worker.kill)

    def _make_trainer(self, *arguments):
        return self._trainers[threading.get_ident()] or make_trainer(*arguments)

    def _worker(self, url):
        self._workers.append(Worker(self, url))
        return self._workers[-1]


@contextlib.contextmanager
def rigs(folders, monkeypatch):
    """Gives a function of a URL and settings, and ends all that it started."""
    with contextlib.ExitStack() as stack:

        def make(url, settings=None):
            rig = Rig(url, folders.mktemp("store"), settings or {}, monkeypatch)
            return stack.enter_context(contextlib.closing(rig))

        yield make
