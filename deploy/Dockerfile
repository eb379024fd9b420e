# From the repository's root: docker build -f deploy/Dockerfile -t reknit:0.1.0 .
# BASE is any image of Debian or Ubuntu with Python 3.10 or later, pip, and a glibc as new as that of
# RUST. PyTorch is installed unless it is there.
ARG BASE=python:3.12-slim-bookworm
ARG RUST=rust:1.95-bookworm

FROM ${RUST} AS build
RUN apt-get update && apt-get install -y --no-install-recommends python3-venv \
    && python3 -m venv /venv
COPY . /source
RUN --mount=type=cache,target=/cache CARGO_HOME=/cache/cargo CARGO_TARGET_DIR=/cache/target \
    /venv/bin/pip wheel --no-deps --wheel-dir /dist /source

FROM ${BASE}
USER root
ENV PIP_BREAK_SYSTEM_PACKAGES=1
# torch.compile needs a compiler as it runs, and Python's headers, which Debian packs apart.
RUN headers=$(python3 -c 'import sysconfig; print(sysconfig.get_path("include"))') && apt-get update \
    && apt-get install -y --no-install-recommends g++ $([ -e "$headers/Python.h" ] || echo python3-dev) \
    && rm -rf /var/lib/apt/lists/*
# In a layer of its own, so that a new reknit is a small download.
RUN python3 -m pip install --no-cache-dir numpy torch
# With a mount in place of this copy, Buildah would take an old wheel from its cache.
COPY --from=build /dist /dist
RUN python3 -m pip install --no-cache-dir /dist/*.whl
COPY examples /opt/reknit/examples
USER 1000:1000
ENV HOME=/tmp USER=reknit
WORKDIR /tmp
ENTRYPOINT ["reknit"]
