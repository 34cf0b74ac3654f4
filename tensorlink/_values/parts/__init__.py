"""Published values, of which a reader may need only some elements.

A version has *parts*. The first is its layout's payload, and a sharded or a delta version has one more for each rank.
A reader asks each part for *slabs*, which travel as *tiles*, whole or as their changed elements.
"""
