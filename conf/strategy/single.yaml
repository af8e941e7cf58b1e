# One rank, without parallelism.
name: single
