#!/usr/bin/env bash
# Builds both images with buildah, which needs no Docker engine, and tests each as its non-root user.
# Run it as root, through `make images`.
#   BASE_IMAGE   An image to build on. Unset, debootstrap makes one, with the Python in PYTHON_ROOT.
#   PYTHON_ROOT  The directory of a relocatable Python, such as one that uv installs.
#   TORCH_WHEELS A directory with torch's CPU wheel, for when PyTorch's index is unreachable.
#   FLAVOURS     "cpu cuda" by default.
set -euo pipefail
cd "$(dirname "$0")/.."
export BUILDAH_ISOLATION=chroot STORAGE_DRIVER=vfs
scratch=$(mktemp --directory)
containers=()
trap 'for container in "${containers[@]}"; do buildah rm "$container" >/dev/null; done; rm -rf "$scratch"' EXIT

if [ -z "${BASE_IMAGE:-}" ]; then
    BASE_IMAGE=localhost/rlkit-base
    if ! buildah inspect --type image $BASE_IMAGE >/dev/null 2>&1; then
        debootstrap --variant=minbase bookworm "$scratch/root" >/dev/null
        containers+=("$(buildah from scratch)")
        buildah add --quiet "${containers[-1]}" "$scratch/root" /
        buildah add --quiet "${containers[-1]}" "$PYTHON_ROOT" /usr/local
        buildah commit --quiet "${containers[-1]}" $BASE_IMAGE
    fi
fi

run_in_container() { buildah run --volume "$scratch/runs:/work/runs" "${containers[-1]}" -- "$@"; }

for flavour in ${FLAVOURS:-cpu cuda}; do
    options=(--build-arg "BASE_IMAGE=$BASE_IMAGE" --build-arg "FLAVOUR=$flavour")
    if [ "$flavour" = cpu ] && [ -n "${TORCH_WHEELS:-}" ]; then
        options+=(--volume "$TORCH_WHEELS:/wheels:ro")
        options+=(--build-arg "TORCH_SOURCE=--no-index --find-links /wheels")
    fi
    # During the build only, pip trusts the host's certificate.
    if [ -n "${PIP_CERT:-}" ]; then
        printf '[global]\ncert = /pip-cert\ntimeout = 180\n' >"$scratch/pip.conf"
        options+=(--volume "$PIP_CERT:/pip-cert:ro" --volume "$scratch/pip.conf:/etc/pip.conf:ro")
    fi
    buildah build "${options[@]}" --file docker/Dockerfile --tag "rlkit:$flavour" .

    rm -rf "$scratch/runs"
    install --directory --owner 1000 "$scratch/runs"
    containers+=("$(buildah from --pull-never "rlkit:$flavour")")
    test "$(run_in_container id -u)" = 1000
    run_in_container rlkit doctor | tee "$scratch/doctor.txt"
    grep --quiet "Japanese in WenQuanYi" "$scratch/doctor.txt"
    if [ "$flavour" = cuda ]; then
        # Triton needs a C compiler and Python's headers.
        run_in_container bash -c '
            include=$(python -c "import sysconfig; print(sysconfig.get_path(\"include\"))")
            echo "#include <Python.h>" | gcc -shared -fPIC -I "$include" -x c - -o /cache/test.so'
    fi
    # Send SIGTERM, as `docker stop` does, after the first episode.
    run_in_container bash -c '
        rlkit train crane-gail --steps 600000 --out runs/a &
        until [ "$(cat runs/a/episodes.csv 2>/dev/null | wc -l)" -gt 1 ]; do
            kill -0 $! || exit; sleep 0.2
        done
        kill -TERM $!; ! wait $!'
    test -e "$scratch/runs/a/checkpoints/last.safetensors"
    test ! -e "$scratch/runs/a/evaluation.json"
    run_in_container rlkit resume runs/a
    run_in_container rlkit render runs/a --out runs/a.mp4
    test -s "$scratch/runs/a.mp4"
    test -z "$(find "$scratch/runs" ! -uid 1000)"
    echo "The $flavour image trained, stopped, resumed and rendered."
done
