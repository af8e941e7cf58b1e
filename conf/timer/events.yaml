# Device events around the call, behind a short sleep.
name: events
