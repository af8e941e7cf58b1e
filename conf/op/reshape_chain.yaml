# Many reshapes in a row.
family: chain
link: reshape
