"""Code that is marked with `torch.compiler.disable`, and cannot be traced, runs as it is.

`reach.py` finds the objects that it may use. `calls.py` runs it with the graph's tensors in their
places, and undoes its writes. Those and its result are described by a form (`forms.py`), which is
learnt and checked as a branch's outcome is. From the form, `escapes.py` gives the trace the result
and makes the writes again, so that they take effect as the step's own do. `call_site.py` adds
the nodes.
"""
