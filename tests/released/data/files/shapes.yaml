mm:
  shapes: [[128, 256, 512], [2, 64, 64, 64]]
BlasBenchmark:
  shapes: [[2, 384, 384, 384]]
add_:
  shapes: [[7, 9]]
default:
  shapes: [[4096, 4096], [1024]]
