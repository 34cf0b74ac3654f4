# Gives each stage a GPU of its own, and the CUDA build of torch. Needs the NVIDIA Container Toolkit:
#
#     docker compose -f docker-compose.yml -f docker-compose.gpu.yml up --build --abort-on-container-failure
#
# With fewer than three GPUs, let stages share one: STAGE1_GPU=0 STAGE2_GPU=0 docker compose ...

x-stage: &stage
  # A name of its own, so that the image with the CPU build is never taken for it.
  image: ${COMPOSE_PROJECT_NAME:-tensorlink}-stage-cuda
  # NCCL takes about 34 MB for each peer, so two peers overflow Docker's 64 MiB. Only what is used takes memory.
  shm_size: 1gb

services:
  stage0:
    <<: *stage
    build:
      args:
        TORCH_INDEX: ""
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["${STAGE0_GPU:-0}"], capabilities: [gpu]}

  stage1:
    <<: *stage
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["${STAGE1_GPU:-1}"], capabilities: [gpu]}

  stage2:
    <<: *stage
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["${STAGE2_GPU:-2}"], capabilities: [gpu]}
