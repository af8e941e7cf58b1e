# The network for an emulation's forecast: network.results=DIR, or explicit bandwidths and
# latencies.
name: custom
