"""`apply`: creates the topics, subjects and manifests that a workspace's files ask for.

`workspace.apply` first makes a plan for each stream and join, which writes nothing, and then executes them.
"""
