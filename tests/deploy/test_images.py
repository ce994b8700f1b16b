"""What the learner's image needs on a GPU host. No engine builds it here, so these read the Dockerfile."""

import shlex
import subprocess
import tomllib

import pytest
from packaging.requirements import Requirement

from tests.deploy.images import ROOT, steps

LEARNER = steps("learner")


def test_it_looks_for_the_driver_where_gke_mounts_it():
    env = dict(pair.split("=", 1) for verb, rest in LEARNER if verb == "ENV" for pair in shlex.split(rest))
    assert "/usr/local/nvidia/lib64" in env["LD_LIBRARY_PATH"].split(":")
    assert "/usr/local/nvidia/bin" in env["PATH"].split(":")


def test_it_has_the_compilers_that_torch_compile_calls():
    (install,) = (rest.split() for verb, rest in LEARNER if verb == "RUN" and "apt-get install" in rest)
    assert {"gcc", "g++", "libc6-dev"} <= set(install)


@pytest.mark.parametrize(
    ("cuda", "build", "index"),
    [("", "", []), ("cu126", "+cu126", ["--extra-index-url", "https://download.pytorch.org/whl/cu126"])],
)
def test_its_torch_is_pypis_unless_another_cuda_is_asked_for(cuda, build, index):
    step = next(rest for verb, rest in LEARNER if verb == "RUN" and "torch" in rest)
    assert LEARNER.index(("ARG", "CUDA=")) < LEARNER.index(("RUN", step))
    script = f'pip() {{ echo "$@"; }}; CUDA={cuda}; {step}'
    words = subprocess.run(["sh", "-c", script], cwd=ROOT, capture_output=True, text=True).stdout.split()
    (pin,) = (line for line in (ROOT / "constraints.txt").read_text().split() if line.startswith("torch=="))
    assert words[3:] == [pin + build, *index]


def test_no_torch_is_allowed_that_stays_in_capture_state_after_a_failed_capture():
    needs = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    (torch,) = (need for need in needs if need.name == "torch")
    assert list(torch.specifier.filter(["2.12.1", "2.13.0"])) == ["2.13.0"]
