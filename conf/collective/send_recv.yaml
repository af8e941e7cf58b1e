# Point-to-point: every rank sends to the next rank in a ring.
family: collective
kind: send_recv
