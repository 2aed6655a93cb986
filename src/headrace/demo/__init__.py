"""The example workspace, and the shop that the demo plays."""
