# No communication: every rank copies within its own memory, and slow ones are named.
family: collective
kind: copy
