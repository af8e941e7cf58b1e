# CUDA events around the call, queued behind a short sleep on the device.
name: events
