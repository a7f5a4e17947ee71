# One image for the head and the workers. From the repository's root:
#   docker build -f cluster/Dockerfile -t tp-runtime:0.1.0 .
# CUDA's libraries come from PyPI, so a host needs only a driver for CUDA 13 and the NVIDIA container toolkit.
# Give `docker run` --gpus all and --shm-size 1g: NCCL needs more shared memory than Docker's 64 MB.
FROM python:3.12-slim-bookworm

# Triton compiles its launchers with gcc, and KubeRay's probes run wget.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev openmpi-bin wget \
    && rm -rf /var/lib/apt/lists/*

ARG EXTRAS=cuda,mpi,ray-serve
ARG RAY_VERSION=2.61.0
WORKDIR /opt/tp-runtime
COPY pyproject.toml README.md LICENSE ./
COPY plugins plugins
COPY workers workers
COPY tp_runtime tp_runtime
COPY cluster/job.py cluster/job.py
# hadolint ignore=DL3013
RUN pip install --no-cache-dir ".[${EXTRAS}]" "ray[default]==${RAY_VERSION}" \
    && useradd --create-home --uid 1000 runtime

USER 1000
WORKDIR /home/runtime
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility RAY_USAGE_STATS_ENABLED=0
# GKE mounts the driver here, and does not tell the dynamic linker.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
CMD ["tp-runtime", "doctor"]
