"""Runs the PTX that Triton compiles, on a CPU. Tests reach it through the `simulator` fixture.

Triton's real compiler and launcher run over a stand-in driver, which hands each launch to an interpreter
of PTX. It finds wrong results, bad addresses and races between warps, and counts work. It knows nothing
of time or of what ptxas makes of the PTX.

    __main__.py    a command that prints one call's counts
    client.py      the fixture, which sends a function to the worker
    worker.py      a process without Triton's interpreter, in which the function runs
    driver.py      the stand-in driver, over libcuda.c
    ptx.py         text to instructions
    execute.py     control flow
    threads.py     registers and their types
    memory.py      bounds and races
    arithmetic.py, transfers.py, warps.py    the instructions
"""
