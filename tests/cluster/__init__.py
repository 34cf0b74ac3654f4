"""Real launchers, network namespaces and installed packages."""
