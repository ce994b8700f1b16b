# From the root of the checkout:
#   docker build -f deploy/Dockerfile --target collector -t mqrl-collector .
#   docker build -f deploy/Dockerfile --target learner -t mqrl-learner .
# Add --build-arg EXTRAS=box2d,mujoco for the environments that you need.
# Add --build-arg CUDA=cu126 for a driver before 580, or a GPU before Turing.

FROM python:3.11-slim AS python
RUN python3 -m venv /app
# The user has no account, so libraries get its name and a writable home from here.
ENV PATH=/app/bin:$PATH HOME=/tmp USER=mqrl PIP_NO_CACHE_DIR=1
WORKDIR /src
COPY constraints.txt ./
ENTRYPOINT ["mqrl"]

# Collectors, gateways, the autoscaler and the admin commands. It has no torch.
FROM python AS collector
ARG EXTRAS=
COPY light/pyproject.toml light/
COPY mqrl mqrl/
RUN pip install --constraint constraints.txt "./light${EXTRAS:+[$EXTRAS]}"
WORKDIR /project
USER 10001:10001
CMD ["collector"]

# The learner, the evaluator and `mqrl init`. PyPI's torch brings CUDA 13; the host gives the driver.
FROM python AS learner
# torch.compile builds its kernels and their launchers as the learner starts.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc g++ libc6-dev && rm -rf /var/lib/apt/lists/*
ARG CUDA=
RUN pip install --constraint constraints.txt "$(grep ^torch== constraints.txt)${CUDA:++$CUDA}" ${CUDA:+--extra-index-url https://download.pytorch.org/whl/$CUDA}
ARG EXTRAS=
COPY pyproject.toml README.md ./
COPY mqrl mqrl/
RUN pip install --constraint constraints.txt ".${EXTRAS:+[$EXTRAS]}"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here, and leaves it to the image to look.
ENV PATH=$PATH:/usr/local/nvidia/bin LD_LIBRARY_PATH=/usr/local/nvidia/lib64
WORKDIR /project
USER 10001:10001
CMD ["learner"]
