# What a forecast assumes: network.results=DIR, or bandwidth and latency by hand.
name: custom
