# Wall clock from the call until the device is idle.
name: wall
