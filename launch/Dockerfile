# From the repository's root: docker build -f launch/Dockerfile -t megatron-rl .
# This file has not been built. The base image needs Python 3.12 and torch 2.11, or later ones.
ARG NEMO_TAG=26.08
FROM nvcr.io/nvidia/nemo:${NEMO_TAG}

# The image's own Megatron, or one in a mounted home folder, would shadow the wheel.
ENV PYTHONPATH="" PYTHONNOUSERSITE=1

COPY . /opt/megatron-rl
WORKDIR /opt/megatron-rl
RUN python launch/install.py '.[wandb]' && megatron-rl --help
