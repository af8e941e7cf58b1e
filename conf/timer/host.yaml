# Host time to queue the call.
name: host
