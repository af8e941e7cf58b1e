"""What has been released, held from outside. A change that needs an edit here breaks a user.

Only `planner.py` knows the package's internals. The files under `data/` were written by release
0.1.0, and are never edited. A later release may add keys, columns and choices, put them in
another order, and reword all that is written for people.
"""
