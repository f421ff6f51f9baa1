"""Statistics, bottleneck reports and traces."""
