# Gives the learner a GPU. It needs the NVIDIA Container Toolkit.
#   docker compose -f compose.yaml -f compose.gpu.yaml up --build --detach
services:
  # With cuda, a learner that cannot use its GPU stops and says why, instead of training on the CPU.
  init:
    command: [init, run.toml, --set, learner.device=cuda]
  learner:
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]
