# Matmul throughput of each device, to find slow ones. No communication.
family: collective
kind: matmul
