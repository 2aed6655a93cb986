"""Running what a governed environment has approved, whatever lies in the folder or the catalog."""
