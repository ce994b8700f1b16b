"""What to say when a package is missing: one that the light install leaves out, or shipped code needs."""

import importlib.util
import shlex
import socket
from collections.abc import Mapping

from mqrl.errors import BadInput

LEFT_OUT = ("torch", "onnx", "onnxscript", "tensorboard", "matplotlib", "fakeredis")
_NEEDED_BY = {"learner": "torch", "evaluator": "tensorboard"}

_of_shipped_code: Mapping[str, str] | None = None  # while this process runs such code


def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def require(package: str, what: str) -> None:
    """Raises unless the package is installed. `what` names the feature that needs it."""
    if not is_installed(package):
        raise _lacking(package, what)


def require_for_role(role: str) -> None:
    if role in _NEEDED_BY:
        require(_NEEDED_BY[role], f"The {role}")


def expect_packages(packages: Mapping[str, str]) -> None:
    """Notes that this process runs shipped code, which had these packages at home, by their modules."""
    global _of_shipped_code
    _of_shipped_code = packages


def require_tracker(name: str) -> None:
    """Raises unless a tracker's package is installed. A folder such as ./wandb does not count."""
    if not ((found := importlib.util.find_spec(name)) and found.origin):
        raise BadInput(
            f"track.{name} needs mqrl's extra `{name}`, which is not installed here. "
            f"From the mqrl checkout: pip install '.[{name}]'. Or turn it off with --set track.{name}=none."
        )


def as_left_out(error: BaseException) -> BadInput | None:
    """Explains `error` if it is a failed import of what the light install or shipped code lacks."""
    if not (isinstance(error, ModuleNotFoundError) and error.name):
        return None
    if error.name in LEFT_OUT:
        return _lacking(error.name, "This")
    if _of_shipped_code is None:
        return None
    package = _of_shipped_code.get(error.name.partition(".")[0])
    fix = "Install its package there, or if it is your own, ship a folder that does not leave it out."
    return BadInput(
        f"The run's code imports {error.name!r}, which was not shipped and is not installed on "
        f"{socket.gethostname()}. " + (f"Run: pip install {shlex.join(package.split())}" if package else fix)
    )


def _lacking(package: str, what: str) -> BadInput:
    return BadInput(
        f"{what} needs {package}, which is not installed here. "
        "Use the full install, from the mqrl checkout: pip uninstall mqrl-light && pip install ."
    )
