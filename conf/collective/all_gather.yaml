# Every rank gets every rank's part.
family: collective
kind: all_gather
