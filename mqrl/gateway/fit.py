"""Whether a run's observations fit through a gateway."""

import math

from mqrl.config.settings import Config
from mqrl.errors import BadInput
from mqrl.wire.spaces import EnvSpec

ENVELOPE_BYTES = 300  # of a request, and of each array in it


def external_spec(config: Config) -> EnvSpec:
    from mqrl.envs.describe import declared_spec  # Gymnasium is slow to import, and a gateway needs none

    spec = declared_spec(config)
    require_fit(config, spec)
    return spec


def require_fit(config: Config, spec: EnvSpec) -> None:
    arrays = sum(leaf.size * leaf.wire_dtype.itemsize + ENVELOPE_BYTES for leaf in spec.observation.leaves)
    least = ENVELOPE_BYTES + arrays + (spec.logits if spec.mask_in else 0)
    if least > config.gateway.max_request_mb * 1e6:
        raise BadInput(
            "One observation is too large for a request. "
            f"Set gateway.max_request_mb to {math.ceil(least / 1e3) / 1e3} or more."
        )
