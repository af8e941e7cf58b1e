# One rank and no wrapper.
name: single
