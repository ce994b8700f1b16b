"""The `[gateway]` table: the limits that a run's gateways set their clients."""

from pydantic import Field

from mqrl.config.section import Settings


class GatewaySettings(Settings):
    max_idle_s: float = Field(60.0, gt=0, le=1e6, description="An episode that is silent for longer is cut.")
    max_episodes: int = Field(4096, ge=1, le=10**6, description="Open episodes in one gateway.")
    max_client_episodes: int = Field(
        1024, ge=1, le=65536, description="Open episodes of one client or connection; entries in one request."
    )
    max_request_mb: float = Field(1.0, ge=0.001, le=256, description="The size of one request.")
    max_requests_per_s: float = Field(50_000.0, ge=1, description="The rate of one connection.")
