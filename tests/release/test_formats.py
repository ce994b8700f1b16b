"""docs/formats.md against the code and the stored samples, and what becomes of a newer format."""

import hashlib
import json
import re
import struct
import zipfile

import msgpack
import numpy as np
import pytest
import safetensors
import safetensors.numpy
import zstandard

from mqrl import load, read_archive
from mqrl.broker import connection as keys
from mqrl.errors import NewerFormat
from mqrl.fleet import location as embedded_address
from mqrl.gateway import client, protocol
from mqrl.learner.ranks import group
from mqrl.nets import export
from mqrl.run.record import open_run
from mqrl.run.stored.graphs import read_export
from mqrl.store import layout, open_store
from mqrl.wire import segment, tensors
from mqrl.wire import segment as packing
from tests.docs.pages import prose
from tests.release.commands import mqrl
from tests.release.messages import restore_redis
from tests.release.stored_runs import RELEASES, STORED, copy_store, digest, recorded
from tests.support.shell import CHECKOUT, Shell

PAGE = prose(CHECKOUT / "docs" / "formats.md")
NEWEST = STORED / RELEASES[-1]
BUNDLED = re.compile(r"([a-z]+)/\d{10,}-\d+\.([a-z]+)\.([0-9a-f]{64})\.([a-z]+)")


def table(first_column):
    """The rows of the page's table with that heading."""
    rows = re.search(rf"^\| {first_column} \|.*\n\|---.*\n((?:\|.*\n)+)", PAGE, re.MULTILINE)[1]
    return [[cell.strip() for cell in row.split("|")[1:-1]] for row in rows.splitlines()]


def spans(text):
    return re.findall(r"`([^`]+)`", text)


def section(heading):
    return re.search(rf"^(#+) {heading}\n(.*?)(?=^##? |^\1 |\Z)", PAGE, re.MULTILINE | re.DOTALL)[2]


def undescribed(names, *headings):
    """On the page, `*` stands for anything, and a lone capital for a number."""
    described = [re.escape(span) for heading in headings for span in spans(section(heading))]
    pattern = "|".join(re.sub(r"\b[A-Z]\b", r"\\d+", span.replace(r"\*", ".*")) for span in described)
    return {name for name in names if not re.fullmatch(pattern, name)}


NUMBERS = {name: int(number) for name, number, _ in table("format")}


def test_the_page_has_the_numbers_kinds_and_keys_of_the_code():
    assert {
        "store": layout.FORMAT,
        "tensors": tensors.FORMAT,
        "segment": segment.FORMAT,
        "Redis": keys.PROTOCOL,
        "address": embedded_address.FORMAT,
        "export": export.FORMAT,
        "gateway": protocol.PROTOCOL,
        "ranks": group.PROTOCOL,
    } == NUMBERS
    # An older learner would quarantine a newer segment, so these two must have stopped it before.
    assert min(layout.FORMAT, keys.PROTOCOL) >= segment.FORMAT
    assert client.PROTOCOL == protocol.PROTOCOL
    kinds = {spans(row[0])[0]: dict(part.split(".") for part in spans(row[1])) for row in table("kind")}
    assert kinds == layout.PARTS
    in_code = {re.sub(r"mqrl:\{r\}:|:id", "", key) for key in keys.run_keys("r", "id").values()}
    assert set(re.findall(r"^\| `((?:in|ctl):\w+)` \|", PAGE, re.MULTILINE)) == in_code


def test_every_stored_file_has_a_documented_name_its_hash_and_a_number():
    kinds = set()
    for file in (file for run in NEWEST.glob("*/config") for file in run.parent.rglob("*") if file.is_file()):
        key, data = "/".join(file.relative_to(NEWEST).parts[1:]), file.read_bytes()
        if re.fullmatch(r"tensorboard/((learner|evaluator)/)?events\.out\.tfevents\.\d{10}", key):
            assert b"brain.Event:2" in data[:64]
            continue
        if key == "graphs/wanted":
            assert not data
            continue
        name = BUNDLED.fullmatch(key)
        assert name, key
        kind, part, sha256, suffix = name.groups()
        assert (layout.PARTS[kind][part], hashlib.sha256(data).hexdigest()) == (suffix, sha256)
        if suffix == "safetensors":
            assert header_of(data)["__metadata__"] == {"mqrl.format": str(NUMBERS["tensors"])}
        elif suffix == "zip":
            members = zipfile.ZipFile(file).infolist()
            assert {(own.date_time[0], own.external_attr >> 16 & 0o777) for own in members} == {(1980, 0o644)}
        else:
            fields = json.loads(data) if suffix == "json" else msgpack.unpackb(data)
            assert fields["format"] == NUMBERS["store"]
            assert not undescribed(fields.keys() - {"format"}, "The store"), key
        kinds.add(kind)
    assert kinds == layout.PARTS.keys()


def test_every_object_of_a_stored_sweep_has_a_documented_name_its_fields_and_a_number():
    for name, described in table("object of a sweep"):
        pattern = re.sub(r"NUMBER|GENERATION|RANDOM", "*", spans(name)[0])
        files = list(NEWEST.glob(f"sweep/sweep/{pattern}"))
        assert files, pattern
        for fields in (json.loads(file.read_bytes()) for file in files):
            assert fields.pop("format") == NUMBERS["store"]
            assert fields.keys() == set(spans(described)) - {"auto"}


@pytest.mark.parametrize(
    ("kind", "headings"),
    [
        ("versions", ["Weights"]),
        ("start", ["Weights"]),
        ("checkpoints", ["Weights", "Checkpoints"]),
        ("replay", ["Replay increments and archives", "Other kinds"]),
    ],
)
def test_the_page_names_every_stored_tensor(kind, headings):
    files = list(NEWEST.glob(f"*/{kind}/*.safetensors"))
    names = {name.rpartition("/")[2] for file in files for name in header_of(file.read_bytes())}
    assert files
    assert not undescribed(names - {"__metadata__", "ticket"}, *headings)


def test_a_reader_written_from_the_page_reads_every_kind_of_segment():
    packings = set()
    for name, facts in recorded(RELEASES[-1], "sent").items():
        message = (NEWEST / "sent" / f"{name}.msgpack").read_bytes()
        fields, arrays = msgpack.unpackb(message), {}
        assert list(fields) == ["format", "version", "slot", "arrays", "data"]
        assert fields["format"] == NUMBERS["segment"]
        at = len(message) - len(fields["data"])
        for array, dtype, shape, how, size in fields["arrays"]:
            at += -at % 8
            arrays[array] = unpacked(message[at : at + size], how, np.dtype(dtype), shape)
            at += size
            packings.add(how)
        assert digest(arrays) == facts["digest"]
        assert not undescribed((array.rpartition("/")[2] for array in arrays), "Segments")
    assert (
        packings == {"raw", "zstd", *packing.STACKS} == {n for row in table("packing") for n in spans(row[0])}
    )


def unpacked(data, how, dtype, shape):
    data = data if how == "raw" else zstandard.decompress(data)
    if how in ("raw", "zstd"):
        return np.frombuffer(data, dtype).reshape(shape)
    axis, frame = 0 if how.endswith("first") else -1, shape[2:]
    frame[axis] = 3 if how.startswith("rgb") else 1
    depth, cells = shape[2:][axis] // frame[axis], shape[0] * shape[1]
    frames, steps = iter(np.frombuffer(data[cells:], dtype).reshape(-1, *frame)), {}
    for cell in (cell for cell in range(cells) if not data[cell]):
        steps[cell] = [next(frames) for _ in range(depth)]
    for cell in (cell for cell in range(cells) if data[cell]):
        steps[cell] = [*steps[cell - shape[1]][1:], next(frames)]
    return np.reshape([np.concatenate(steps[cell], axis) for cell in range(cells)], shape)


def header_of(data):
    return json.loads(data[8 : 8 + struct.unpack_from("<Q", data)[0]])


@pytest.fixture
def store(tmp_path):
    return copy_store(RELEASES[-1], tmp_path)


def from_a_later_release(store, pattern):
    """Raises the number in those files, under their new hashes. Returns all that the store then holds."""
    files = list(store.glob(pattern))
    assert files
    for file in files:
        data = file.read_bytes()
        if file.suffix == ".safetensors":
            later = safetensors.numpy.save(safetensors.numpy.load(data), {"mqrl.format": "99"})
        elif file.suffix == ".json":
            later = json.dumps({**json.loads(data), "format": 99}).encode()
        else:
            later = msgpack.packb({**msgpack.unpackb(data), "format": 99})
        file.unlink()
        file.with_name(file.name.replace(layout.sha256(data), layout.sha256(later))).write_bytes(later)
    return contents(store)


def contents(store):
    return {file: file.read_bytes() for file in store.glob("*/*/*.*")}


@pytest.mark.parametrize(
    ("pattern", "command"),
    [
        ("on-policy/config/*", "status"),
        ("on-policy/config/*", "init CartPole-v1"),
        ("on-policy/epochs/*", "versions gc --keep 1 --yes"),
        ("on-policy/checkpoints/*.json", "versions gc --keep 1 --yes"),
        ("on-policy/checkpoints/*.safetensors", "versions rollback latest --yes"),
        ("self-play/versions/*.safetensors", "play --version latest"),
        ("on-policy/orders/*", "resume"),
        ("on-policy/scale/*", "scale 2"),
        ("on-policy/scores/*", "versions"),
        ("on-policy/best/*.json", "versions promote latest --yes"),
        ("self-play/champions/*.json", "versions promote latest --yes"),
        ("sweep/sweep/plan.json", "runs"),
    ],
)
def test_a_command_refuses_a_newer_format_and_changes_nothing(pattern, command, store, capsys):
    before = from_a_later_release(store, pattern)
    if "rollback" in command:  # which would use the pin's copy of the checkpoint
        for file in store.glob("on-policy/trainers/*"):
            file.unlink()
            del before[file]
    mqrl(*command.split(), "--run", pattern.split("/")[0], "--store", store, status=1)
    assert "is in format 99, and this mqrl reads format 1. Upgrade mqrl." in capsys.readouterr().err
    assert contents(store) == before


@pytest.mark.parametrize(
    ("pattern", "read"),
    [
        ("on-policy/pins/*", lambda store: load("on-policy", store, pinned_version())),
        ("on-policy/best/*.safetensors", lambda store: load("on-policy", store, "best")),
        ("replay/checkpoints/*.json", lambda store: list(read_archive("replay", store))),
        ("on-policy/graphs/*", lambda store: read_export(*open_run(open_store(store), "on-policy"), 0)),
    ],
)
def test_a_reader_refuses_a_newer_format(pattern, read, store):
    from_a_later_release(store, pattern)
    with pytest.raises(NewerFormat, match=r"format 99.*Upgrade mqrl"):
        read(store)


def pinned_version():
    return recorded(RELEASES[-1], "on-policy")["status"]["version"]


def test_a_learner_stops_at_newer_tensors_and_does_not_fall_back_past_them(store, tmp_path):
    newest = max(store.glob("replay/checkpoints/*.safetensors"), key=lambda file: file.name.split("-")[1])
    before = from_a_later_release(store, str(newest.relative_to(store)))
    with Shell(tmp_path) as shell:
        ended = shell.run("train", "Pendulum-v1", "--run", "replay", "--store", str(store), status=1)
    assert "Upgrade mqrl" in ended.err
    assert "Traceback" not in ended.err
    assert contents(store).items() >= before.items()


def test_an_unknown_part_or_setting_is_from_a_later_release(store):
    objects, record = open_run(open_store(store), "replay")
    stored = objects.read_json(objects.bundles("config")[-1], "record")
    stored["config"]["queue"]["lanes"] = 2
    objects.write_json("config", record.revision + 1, 0, stored)
    with pytest.raises(NewerFormat, match=r"queue\.lanes = 2.*Upgrade mqrl"):
        load("replay", store)
    (store / "on-policy" / "versions" / f"0000000009-1.extra.{'0' * 64}.json").touch()
    with pytest.raises(NewerFormat, match=r"extra.*Upgrade mqrl"):
        load("on-policy", store)


def test_a_newer_redis_or_embedded_server_is_refused(store, redis_server, capsys):
    redis = redis_server.client()
    restore_redis(redis, (store / "on-policy.redis.msgpack").read_bytes())
    (state,) = redis.keys("*:state")
    assert int(redis.hget(state, "protocol")) == NUMBERS["Redis"]
    redis.hset(state, "protocol", 99)
    before = {key: redis.dump(key) for key in redis.scan_iter()}
    mqrl("scale", 3, "--run", "on-policy", "--store", store, "--redis", redis_server.url, status=1)
    assert re.search(r"protocol 99.*Upgrade mqrl", capsys.readouterr().err)
    assert {key: redis.dump(key) for key in redis.scan_iter()} == before

    (store / "replay" / "redis.json").write_text('{"format": 99}')
    mqrl("status", "--run", "replay", "--store", store, status=1)
    assert re.search(r"redis.json is in format 99.*Upgrade mqrl", capsys.readouterr().err)
