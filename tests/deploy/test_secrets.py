import hashlib
import stat
from urllib.parse import urlsplit

import pytest

from tests.deploy.compose import fresh_copy, make_secrets, passwords


def test_every_password_is_new_and_private(tmp_path):
    made = []
    for name in ("one", "an other"):
        folder = fresh_copy(tmp_path / name)
        assert make_secrets(folder, "run").returncode == 0
        made += [urlsplit(v).password or v for k, v in passwords(folder).items() if k != "RUN_NAME"]
        assert [stat.S_IMODE((folder / f).stat().st_mode) for f in (".env", "secrets")] == [0o600, 0o700]
    assert len(set(made)) == len(made) >= 12
    assert min(map(len, made)) >= 32


def test_another_name_keeps_the_passwords_and_moves_the_rights(tmp_path):
    folder = fresh_copy(tmp_path)
    make_secrets(folder, "first")
    with (folder / ".env").open("a") as file:
        file.write("EXTRAS=box2d")
    before = passwords(folder)
    assert make_secrets(folder, "second").returncode == 0
    assert passwords(folder) == before | {"RUN_NAME": "second"}
    users = {line.split()[1]: line for line in (folder / "secrets/users.acl").read_text().splitlines()}
    password = urlsplit(before["COLLECTOR_REDIS"]).password
    assert users["collector"].endswith(f" #{hashlib.sha256(password.encode()).hexdigest()}")
    assert ("{second}" in users["collector"], "first" in users["collector"]) == (True, False)
    assert " off " in users["default"]


@pytest.mark.parametrize("words", [[], ["a b"], ["*"], ["a/b"], ["--gateway"], ["run", "--gatway"]])
def test_a_bad_name_or_flag_makes_nothing(tmp_path, words):
    folder = fresh_copy(tmp_path)
    done = make_secrets(folder, *words)
    assert (done.returncode, "usage" in done.stderr, (folder / ".env").exists()) == (2, True, False)
