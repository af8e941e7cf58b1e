# Broadcast from the first rank to all others.
family: collective
kind: broadcast
