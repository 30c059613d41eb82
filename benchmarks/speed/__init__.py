"""`make bench`: compares fedort's speed and memory with others'. docs/benchmarks.md has the method.

A contender is a program that is measured: fedort, a peer (Flower, pfl-research or PyTorch), or a bare loop
that uses no framework. A workload is a job and its contenders. A turn is one contender's run of that job.
"""
