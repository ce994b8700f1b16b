# Gives the learner a GPU. It needs the NVIDIA Container Toolkit.
#   docker compose -f compose.yaml -f compose.gpu.yaml up --build --detach
services:
  learner:
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]
