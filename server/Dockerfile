# The server, without torch. From the repository's root: docker build --file server/Dockerfile .
FROM python:3.11-slim

WORKDIR /app
COPY server/pyproject.toml ./
COPY server/tensorlink_server tensorlink_server
RUN pip install --no-cache-dir .

# A volume mounted on /run/tensorlink takes this directory's owner.
RUN useradd --uid 10001 --create-home tensorlink && install -d -o 10001 -m 700 /run/tensorlink
USER 10001

HEALTHCHECK --interval=5s --timeout=5s --start-period=10s CMD ["tensorlink-server", "--check"]
# Refuses to start without TENSORLINK_SECRET or TENSORLINK_SECRET_FILE.
CMD ["tensorlink-server", "--bind", "0.0.0.0:29600"]
