# Build an image of audiotok, from the top of the repository:
#
#   docker build --file deployments/Dockerfile --target cpu  --tag audiotok:cpu  .
#   docker build --file deployments/Dockerfile --target cuda --tag audiotok:cuda .
#
# docs/deploying.md shows how to run it.

FROM python:3.11-slim-bookworm AS base
ENV VIRTUAL_ENV=/opt/venv PATH=/opt/venv/bin:$PATH
# Mount a volume at /models, so that a model is downloaded only once.
ENV HF_HOME=/models HF_HUB_DISABLE_TELEMETRY=1
# The user cannot write beside the installed code. So that is compiled now, and Numba's cache goes elsewhere.
ENV UV_COMPILE_BYTECODE=1 NUMBA_CACHE_DIR=/tmp/numba
ENV UV_NO_CACHE=1
RUN useradd --create-home --uid 1000 audiotok && install --directory --owner audiotok /models
RUN python -m venv /opt/venv && pip install --no-cache-dir uv==0.13.15
WORKDIR /opt/source
COPY constraints.txt ./


FROM base AS cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN uv pip install --constraint constraints.txt --default-index "$TORCH_INDEX" torch
COPY pyproject.toml README.md ./
COPY audiotok audiotok
COPY flows flows
COPY tasks tasks
RUN uv pip install --constraint constraints.txt ".[speech,dask,datasets]"
USER 1000
WORKDIR /home/audiotok
CMD ["audiotok", "--help"]


FROM base AS cuda
# Triton builds the launcher of each kernel with a C compiler.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -r /var/lib/apt/lists
# PyPI's torch brings its own CUDA libraries, so the host needs only NVIDIA's driver and container toolkit.
ARG TORCH_INDEX=https://pypi.org/simple
RUN uv pip install --constraint constraints.txt --default-index "$TORCH_INDEX" torch
COPY pyproject.toml README.md ./
COPY audiotok audiotok
COPY flows flows
COPY tasks tasks
RUN uv pip install --constraint constraints.txt ".[speech,dask,datasets]"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000
WORKDIR /home/audiotok
CMD ["audiotok", "--help"]
