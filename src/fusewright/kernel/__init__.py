"""From a graph of primitives to loops, for any target.

`placement` and `lowering` make statements, `segmenter` groups them into the parts of `form`,
a `schedule` maps a part's axes onto hardware, and `nest` writes that out as `loops`.
"""
