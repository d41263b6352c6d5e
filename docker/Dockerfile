# One file, two images: --build-arg FLAVOUR=cpu (the default) or cuda.
# torch's CUDA wheels bring their own libraries, so both start from the same small base.
ARG BASE_IMAGE=python:3.14-slim-bookworm

FROM ${BASE_IMAGE} AS runtime
ARG FLAVOUR=cpu
# Triton compiles its CUDA launcher at run time, so the CUDA image needs a C compiler.
# Debian removes a package version when it patches it, so the release is the pin.
# hadolint ignore=DL3008
RUN apt-get update \
    && if [ "$FLAVOUR" = cuda ]; then \
        apt-get install --yes --no-install-recommends gcc libc6-dev; fi \
    && apt-get install --yes --no-install-recommends ca-certificates fonts-wqy-microhei \
    && rm -rf /var/lib/apt/lists/*

FROM runtime AS build
RUN python3 -m venv /opt/rlkit
ENV PATH=/opt/rlkit/bin:$PATH PIP_CONSTRAINT=/source/constraints.txt
WORKDIR /source
COPY constraints.txt ./

ARG FLAVOUR=cpu
# pip's options for finding torch, such as "--find-links /wheels". Empty selects the flavour's default index.
ARG TORCH_SOURCE=""
# PIP_CONSTRAINT pins the versions, and TORCH_SOURCE is meant to split into words.
# hadolint ignore=DL3013,SC2086
RUN if [ "$FLAVOUR" = cpu ]; then default_source="--index-url https://download.pytorch.org/whl/cpu"; fi \
    && pip install --no-cache-dir --no-deps ${TORCH_SOURCE:-$default_source} torch

COPY . .
# imitation pins an older Gymnasium and SB3 than it needs, so it is installed last, with --no-deps.
# hadolint ignore=DL3013
RUN pip install --no-cache-dir ".[contrib,datasets,export,ray,video,waters]" \
    && pip install --no-cache-dir --no-deps imitation \
    && python -c "import torch; actual = 'cuda' if torch.version.cuda else 'cpu'; \
assert actual == '$FLAVOUR', f'This is the $FLAVOUR image, but its torch is for {actual}.'"

FROM runtime
COPY --from=build /opt/rlkit /opt/rlkit
# Any user id can run it, so that files in a mounted directory belong to the host user.
RUN useradd --uid 1000 --home-dir /cache rlkit \
    && install --directory --mode 1777 /cache /work /work/runs
ENV PATH=/opt/rlkit/bin:$PATH HOME=/cache USER=rlkit NUMBA_CACHE_DIR=/cache/numba \
    PYTHONUNBUFFERED=1
USER 1000
WORKDIR /work
ENTRYPOINT ["rlkit"]
CMD ["--help"]
