# docker build --target cpu -t sharpserve:cpu .
# docker build --target cuda -t sharpserve:cuda .
# Add --build-arg EXTRAS="[eval,ray]" for those extras.

FROM python:3.11-slim-bookworm AS base
ENV PATH=/opt/venv/bin:$PATH


FROM base AS build
WORKDIR /src
COPY constraints.txt ./
RUN python -m venv /opt/venv


# torch gets a layer of its own, since it is most of the image and seldom changes.
FROM build AS build-cpu
# PyPI's torch is a CUDA build of several gigabytes. The CPU build is on PyTorch's own index.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --no-cache-dir --no-deps --constraint constraints.txt \
    ${TORCH_INDEX:+--index-url="$TORCH_INDEX"} torch
COPY . sharpserve/
ARG EXTRAS=""
RUN pip install --no-cache-dir --constraint constraints.txt "./sharpserve$EXTRAS"


FROM build AS build-cuda
RUN pip install --no-cache-dir --constraint constraints.txt torch
COPY . sharpserve/
ARG EXTRAS=""
RUN pip install --no-cache-dir --constraint constraints.txt "./sharpserve$EXTRAS"


FROM base AS runtime
RUN useradd --uid 10001 --user-group --create-home --home-dir /data sharpserve
COPY docker/healthcheck.py /opt/
# Models, profiles and compiled kernels are all stored under the home directory, which is the volume.
ENV HOME=/data \
    HF_HOME=/data/huggingface \
    HF_HUB_DISABLE_TELEMETRY=1 \
    SHARPSERVE_PROFILE_DIR=/data/profiles \
    SHARPSERVE_HOST=0.0.0.0 \
    SHARPSERVE_PORT=8000
VOLUME /data
WORKDIR /data
EXPOSE 8000
# The start period allows for a large model's download. It ends at the first success.
HEALTHCHECK --interval=15s --timeout=5s --start-period=60m CMD ["python", "/opt/healthcheck.py"]
ENTRYPOINT ["sharpserve"]
CMD ["serve"]


# The CUDA libraries come with torch, and the driver comes from the host.
FROM runtime AS cuda
# Triton compiles its launchers with a C compiler when they are first used.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build-cuda /opt/venv /opt/venv
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001


FROM runtime AS cpu
COPY --from=build-cpu /opt/venv /opt/venv
USER 10001:10001
