# Gives each stage a GPU of its own. Needs the NVIDIA Container Toolkit:
#
#     docker compose -f docker-compose.yml -f docker-compose.gpu.yml up --build --abort-on-container-failure
#
# With fewer than three GPUs, let stages share one: STAGE1_GPU=0 STAGE2_GPU=0 docker compose ...
services:
  stage0:
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["${STAGE0_GPU:-0}"], capabilities: [gpu]}

  stage1:
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["${STAGE1_GPU:-1}"], capabilities: [gpu]}

  stage2:
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["${STAGE2_GPU:-2}"], capabilities: [gpu]}
