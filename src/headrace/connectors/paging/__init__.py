"""Reading an API resumably, with no Kafka.

A walk goes through the pages of one query: `iterator` makes it, and `position` tracks it as a checkpoint.
A pass reads all rows since the watermark: `reader` makes passes, and `progress` tracks them as a cursor.
A pass takes several walks if the API `caps` its results. `cursor` has the stored form of both.
"""
