mm:
  shapes: [[1024, 1024, 1024]]
BlasBenchmark:
  shapes: [[2, 384, 384, 384]]
default:
  shapes: [[4096, 4096]]
