# From the repository's root:
#   mkdir -p runs && export RLKIT_USER="$(id -u):$(id -g)"
#   docker compose -f docker/compose.yaml up
name: rlkit

x-service: &service
  image: rlkit:cpu
  # Always build: a registry image of this name would be a third party's.
  pull_policy: build
  build:
    context: ..
    dockerfile: docker/Dockerfile
  user: ${RLKIT_USER:-1000:1000}
  init: true
  volumes:
    # Docker would create a missing directory with root as its owner.
    - { type: bind, source: ../runs, target: /work/runs, bind: { create_host_path: false } }
    - cache:/cache

services:
  train:
    <<: *service
    command: train ${RECIPE:-crane-gail}
    # A run writes a checkpoint after the current update.
    stop_grace_period: 2m

  train-gpu:
    <<: *service
    profiles: [gpu]
    image: rlkit:cuda
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args: { FLAVOUR: cuda }
    # Explicit, so that a container without a GPU fails instead of training on the CPU.
    command: train ${RECIPE:-crane-gpu} --device cuda
    stop_grace_period: 2m
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: 1, capabilities: [gpu] }

  tensorboard:
    <<: *service
    entrypoint: [tensorboard]
    command: --logdir runs --bind_all
    ports:
      - "127.0.0.1:6006:6006"

volumes:
  cache:
