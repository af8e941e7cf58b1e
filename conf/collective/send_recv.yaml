# Every rank sends to the next one in a ring.
family: collective
kind: send_recv
