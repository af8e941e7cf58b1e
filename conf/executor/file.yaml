# Your own function that transforms the module: executor.path=FILE.py:FUNCTION.
name: file
