"""The packages that the light install leaves out, and what to say to somebody who needs one."""

import importlib.util

from mqrl.errors import BadInput

LEFT_OUT = ("torch", "onnx", "onnxscript", "tensorboard", "matplotlib", "fakeredis")
_NEEDED_BY = {"learner": "torch", "evaluator": "tensorboard"}


def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def require(package: str, what: str) -> None:
    """Raises unless the package is installed. `what` names the feature that needs it."""
    if not is_installed(package):
        raise _lacking(package, what)


def require_for_role(role: str) -> None:
    if role in _NEEDED_BY:
        require(_NEEDED_BY[role], f"The {role}")


def as_left_out(error: BaseException) -> BadInput | None:
    """Returns an explanation if `error` is the failed import of a package that the light install lacks."""
    if isinstance(error, ModuleNotFoundError) and error.name in LEFT_OUT:
        return _lacking(error.name, "This")
    return None


def _lacking(package: str, what: str) -> BadInput:
    return BadInput(
        f"{what} needs {package}, which is not installed here. "
        "Use the full install, from the mqrl checkout: pip uninstall mqrl-light && pip install ."
    )
