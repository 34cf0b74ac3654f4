"""The images and the Compose files. `make test-docker` runs check_cluster.py, which needs an engine."""
