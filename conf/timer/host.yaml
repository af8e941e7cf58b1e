# The host's time to queue the call.
name: host
