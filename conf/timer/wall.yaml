# Wall-clock time from the call until the device is idle.
name: wall
