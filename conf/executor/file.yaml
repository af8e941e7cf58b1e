# Your own function, which takes the module: executor.path=FILE.py:FUNCTION.
name: file
