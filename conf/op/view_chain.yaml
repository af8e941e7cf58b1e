# Many views in a row.
family: chain
link: view
