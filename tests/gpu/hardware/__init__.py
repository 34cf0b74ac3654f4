"""What only GPUs show. `make test-gpu` runs it on real ones, and `make test-simulated` on the simulator."""
