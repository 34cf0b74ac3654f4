# Trains a digit classifier as three pipeline stages, prints its accuracy, and ends:
#
#     docker compose up --build --abort-on-container-failure
#
# The services may start in any order. The server writes a random secret to a volume that only they mount.
name: tensorlink

x-stage: &stage
  image: ${COMPOSE_PROJECT_NAME:-tensorlink}-stage
  pull_policy: never  # stage0 builds it for all three
  init: true
  environment:
    TENSORLINK_ADDRESS: server:29600
    TENSORLINK_SECRET_FILE: /run/tensorlink/secret
  volumes:
    - secret:/run/tensorlink:ro

services:
  server:
    build:
      context: .
      dockerfile: server/Dockerfile
    command: [tensorlink-server, --bind, "0.0.0.0:29600", --secret-file, /run/tensorlink/secret, --create-secret, --once]
    environment:
      TENSORLINK_SECRET_FILE: /run/tensorlink/secret  # for the image's health check
    volumes:
      - secret:/run/tensorlink

  stage0:
    <<: *stage
    build:
      context: .
    command: [python, examples/cluster.py, --stage, "0"]

  stage1:
    <<: *stage
    command: [python, examples/cluster.py, --stage, "1"]

  stage2:
    <<: *stage
    command: [python, examples/cluster.py, --stage, "2"]

networks:
  default:
    internal: true

volumes:
  secret:
