# Many small additions in a row.
family: chain
link: add
