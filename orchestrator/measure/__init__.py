"""Takes the measurements inside a worker: time, memory, compilation, FLOPs and hardware."""
