# A pipeline stage for docker-compose.yml.

# The wheel is built apart, so that the image needs no compiler.
FROM python:3.11-slim AS build

RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev

WORKDIR /source
COPY pyproject.toml setup.py README.md ./
COPY server/tensorlink_server server/tensorlink_server
COPY tensorlink tensorlink
RUN pip wheel --verbose --no-deps --wheel-dir /dist .

FROM python:3.11-slim

# Where torch comes from. If this is empty, pip uses its usual index, which has the CUDA build.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
# A layer of its own, so that a change to the source does not download it again.
RUN pip install --no-cache-dir ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch==2.13.0

WORKDIR /app
COPY --from=build /dist dist
# A wheel is built even if the accelerator does not compile, so check that it did.
RUN pip install --no-cache-dir "$(echo dist/*.whl)[demo]" && python -c "import tensorlink._channel.native"
COPY examples/cluster.py examples/

# The same user as the server's, who alone can read the secret in /run/tensorlink.
RUN useradd --uid 10001 --create-home tensorlink && install -d -o 10001 -m 700 /run/tensorlink
USER 10001

CMD ["python", "examples/cluster.py"]
