"""Proximity joins: two validated streams in, the pairs that are close in space and time out.

`processor` names the stages in order. `points` turns records into points, `stream_time` tells which are late,
and `repartition` sends the rest through the inbox to the slots of their map cells. There `window_store`
matches and holds them, with the help of `index`, and `matches` writes the pairs.
"""
