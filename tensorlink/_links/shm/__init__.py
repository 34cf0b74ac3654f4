"""Two processes on one host: payloads lie in shared memory, and frames travel on pipes or rings."""
