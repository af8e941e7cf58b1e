"""Makes Triton's interpreter quicker, with the same results."""


def quicken(patch=setattr):
    from triton.runtime import interpreter

    from orchestrator.workloads.kernels import tiles

    # The interpreter's time goes by programs, and the GPU's tile has one for eight columns.
    patch(tiles, "column_sums", lambda: tiles.Tile(2, 512, 4))

    # It swaps Triton's built-ins for its own at every call of a helper. Once a launch is enough.
    launch, swap, swapped = interpreter.GridExecutor.__call__, interpreter._patch_lang, set()

    def launch_afresh(*args, **kwargs):
        swapped.clear()
        return launch(*args, **kwargs)

    def swap_once(function):
        if function.__module__ in swapped:
            return None
        swapped.add(function.__module__)
        return swap(function)

    patch(interpreter.GridExecutor, "__call__", launch_afresh)
    patch(interpreter, "_patch_lang", swap_once)
